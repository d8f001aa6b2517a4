// Turns the text of one kernel into a program.
#include <algorithm>
#include <cstring>

#include "program.h"

namespace ptx {

typedef std::string_view Text;

namespace {

constexpr size_t NOWHERE = Text::npos;

[[noreturn]] void refuse(const char* what, Text text) { throw Fault{INVALID_PTX, what + (": " + std::string(text))}; }

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_in_word(char letter) {
    return ((letter | 32) >= 'a' && (letter | 32) <= 'z') || is_digit(letter) || letter == '_' || letter == '.' ||
           letter == '%' || letter == '$';
}

// Removes and gives the next word, number or punctuation mark. The text is part of one that ends in a zero.
Text next_token(Text& text) {
    const char *start = text.data(), *end = start + text.size();
    for (; start < end && (*start <= ' ' || (start[0] == '/' && start[1] == '/')); start++)
        if (*start == '/') start = std::find(start, end - 1, '\n');
    const char* at = start + (start < end && *start == '-');
    while (at < end && is_in_word(*at)) at += at[1] == ':' && at[2] == ':' ? 3 : 1;
    at += at == start && at < end;
    text = {at, size_t(end - at)};
    return {start, size_t(at - start)};
}

Text peek(Text text) { return next_token(text); }

u64 number(Text token) {
    bool is_float = token.size() > 2 && token[0] == '0' && strchr("fFdD", token[1]);
    char* end;
    u64 value = is_float ? strtoull(token.data() + 2, &end, 16) : strtoull(token.data(), &end, 0);
    if (token.empty() || end + (*end == 'U') != token.data() + token.size()) refuse("not a number", token);
    return value;
}

// A variable or a parameter, such as `.shared .align 16 .b8 tile[1024]`.
struct Declaration {
    Text name, values;
    bool is_shared = false, is_extern = false;
    size_t element_size = 0, size = 0;

    explicit Declaration(Text text) {
        while (name = next_token(text), name.substr(0, 1) == ".") {
            is_shared |= name == ".shared", is_extern |= name == ".extern";
            if (name == ".align") next_token(text);
            if (name == ".local" || name == ".func") refuse("an unknown kind of declaration", name);
            if (int bits = bits_of(name.substr(1))) size = element_size = bits / 8;
        }
        if (next_token(text) == "[" && !is_extern) size *= number(next_token(text)), next_token(text), next_token(text);
        values = text.substr(0, text.find(';'));
    }
};

// Puts a table in the device's memory.
u64 upload(Program& program, Declaration table) {
    std::vector<char>& bytes = program.tables.emplace_back(table.size);
    size_t filled = 0;
    for (Text token; token = next_token(table.values), !token.empty() && filled < table.size;) {
        if (token == "{" || token == "," || token == "}") continue;
        u64 value = number(token);
        memcpy(&bytes[filled], &value, table.element_size), filled += table.element_size;
    }
    simt::allocations.push_back({bytes.data(), bytes.size(), simt::device});
    return (u64)(simt::allocations.size() - 1) << simt::OFFSET_BITS;
}

struct Register {
    int bits;
    // Whether each value that it holds is made and used within one basic block.
    bool is_temporary = true;
    int basic_block = -1, last_use = -1, slot = -1;
};

// That of one register, or of a family such as %r<9>.
struct Name {
    Text text;
    bool is_family;
    int first_register;
};

class Parser {
    Program& program;
    Text header, text;
    std::vector<Register> registers;
    std::vector<Name> names;
    // Where each scope's names start. Inline assembly opens scopes of its own.
    std::vector<size_t> scopes;
    std::map<Text, u64> variables;
    std::map<Text, int> labels;
    std::vector<std::pair<int, Text>> branches;
    int basic_block = 0;

    u64 place(const Declaration& variable) {
        if (variable.is_extern && variable.is_shared) return DYNAMIC_SHARED << SHARED_OFFSET_BITS;
        if (!variable.is_shared) return upload(program, variable);
        program.shared.push_back(variable.size);
        return (DYNAMIC_SHARED + program.shared.size()) << SHARED_OFFSET_BITS;
    }

    // The module's variables are placed when they are first named.
    u64 address_of(Text name) {
        if (variables.count(name)) return variables[name];
        for (size_t at = header.find(name); at != NOWHERE; at = header.find(name, at + 1)) {
            Text line = header.substr(header.rfind('\n', at) + 1);
            if (line[0] == '.' && Declaration(line).name == name) return variables[name] = place(Declaration(line));
        }
        refuse("an unknown name", name);
    }

    int slot_of(Text token) {
        static const std::map<Text, int> specials = {
            {"%tid.x", THREAD},      {"%laneid", LANE},    {"%ctaid.x", BLOCK_X},
            {"%ctaid.y", BLOCK_Y},   {"%ntid.x", THREADS}, {"%nctaid.x", BLOCKS_X},
            {"%nctaid.y", BLOCKS_Y}, {"%clock64", CLOCK},  {"_", SINK}};
        if (is_digit(token[0]) || token[0] == '-') return program.constant(number(token));
        size_t len = token.size();
        int index = 0;
        for (int weight = 1; is_digit(token[len - 1]); weight *= 10) index += weight * (token[--len] - '0');
        for (auto name = names.rbegin(); name != names.rend(); name++)
            if (name->text == (name->is_family ? token.substr(0, len) : token))
                return name->first_register + name->is_family * index;
        return specials.count(token) ? specials.at(token) : program.constant(address_of(token));
    }

    void declare_registers(Text list) {
        int bits = bits_of(next_token(list).substr(1));
        for (Text name; name = next_token(list), !name.empty();) {
            int count = 1;
            names.push_back({name, next_token(list) == "<", (int)registers.size()});
            if (names.back().is_family) count = number(next_token(list)), next_token(list), next_token(list);
            registers.resize(registers.size() + count, {bits});
        }
    }

    void note_use(int slot, bool is_set) {
        if (slot < SPECIALS) return;
        Register& used = registers[slot];
        if (used.basic_block != basic_block && (used.basic_block >= 0 || !is_set)) used.is_temporary = false;
        used.basic_block = basic_block, used.last_use = program.code.size() - 1;
    }

    // Gives how many registers are set.
    int read_operands(Text rest, Statement& statement) {
        Instruction& instruction = statement.instruction;
        bool has_result = peek(rest) != "[", joins = false, is_in_braces = false;
        int addresses = 0;
        for (Text token; token = next_token(rest), !token.empty();) {
            if (token == "[") addresses++;
            else if (token == "+") instruction.offsets[addresses > 1] = number(next_token(rest));
            else if (token == "{" || token == "}") is_in_braces = token == "{", joins = false;
            else if (token == "|") joins = true;
            else if (token != "," && token != "]") {
                if (instruction.operands == std::size(instruction.slots)) refuse("too many operands", rest);
                int slot = slot_of(token), bits = slot < 0 ? 64 : registers[slot].bits;
                if (instruction.operands == 0) statement.result_bits = bits;
                instruction.wide |= (bits == 64) << instruction.operands;
                instruction.slots[instruction.operands++] = slot;
                if (!joins) statement.groups.push_back(0);
                statement.groups.back()++, joins = is_in_braces;
            }
        }
        return has_result && instruction.operands ? statement.groups[0] : 0;
    }

    void read_instruction(Text line) {
        Instruction& instruction = program.code.emplace_back();
        program.lines.push_back(line);
        Text rest = line, opcode = next_token(rest);
        if (opcode == "@") {
            instruction.is_guarded = true, instruction.guard_is_negated = peek(rest) == "!";
            if (instruction.guard_is_negated) next_token(rest);
            note_use(instruction.guard = slot_of(next_token(rest)), false);
            opcode = next_token(rest);
        }
        Statement statement = {program, instruction, opcode.substr(0, opcode.find('.'))};
        statement.modifiers.reserve(8), statement.groups.reserve(8);
        for (size_t dot = opcode.find('.'), end; dot != NOWHERE; dot = end)
            end = opcode.find('.', dot + 1), statement.modifiers.push_back(opcode.substr(dot + 1, end - dot - 1));
        if (statement.name == "bra") branches.push_back({program.code.size() - 1, next_token(rest)});
        int results;
        try {
            results = read_operands(rest, statement);
        } catch (const Fault& fault) {
            refuse(("an unknown instruction, with " + fault.message).c_str(), line);
        }
        for (int index = instruction.operands; index--;)
            note_use(instruction.slots[index], index < results && !instruction.is_guarded);
        if (!decode(statement) || !statement.modifiers.empty()) refuse("an unknown instruction", line);
        basic_block += instruction.flow == BRANCH;
    }

    // PTX has thousands of registers. Temporaries share slots, which keeps a warp's within the processor's cache.
    void assign_slots() {
        std::vector<int> unused[2];
        std::vector<Register*> ended;
        program.slots = SPECIALS;
        for (int at = 0; at < (int)program.code.size(); at++) {
            Instruction& instruction = program.code[at];
            auto assign = [&](int& slot) {
                if (slot < SPECIALS) return;
                Register& used = registers[slot];
                std::vector<int>& pool = unused[used.bits == 64];
                if (used.slot < 0 && used.is_temporary && !pool.empty()) used.slot = pool.back(), pool.pop_back();
                if (used.slot < 0) used.slot = program.slots, program.slots += used.bits == 64 ? 2 : 1;
                if (used.is_temporary && used.last_use == at) ended.push_back(&used), used.last_use = -1;
                slot = used.slot;
            };
            assign(instruction.guard);
            std::for_each_n(instruction.slots, instruction.operands, assign);
            for (Register* used : ended) unused[used->bits == 64].push_back(used->slot);
            ended.clear();
        }
    }

   public:
    Parser(Program& program, Text header) : program(program), header(header), text(program.text) {
        registers.resize(SPECIALS, {32});
    }

    // Reads from the kernel's opening parenthesis.
    void read(Kernel& kernel) {
        Text list = text.substr(1, text.find(')') - 1);
        if (list.find(',') != NOWHERE) refuse("more than one parameter", list);
        Declaration parameter(list);
        variables[parameter.name] = 0, kernel.parameter_size = parameter.size;
        for (Text token; token = next_token(text), token != "{" && !token.empty();)
            if (token == ".maxntid") kernel.max_threads = number(next_token(text));
        for (scopes = {0}; !scopes.empty();) {
            Text token = next_token(text);
            if (token.empty()) refuse("a kernel without an end", program.name);
            if (token == "{") scopes.push_back(names.size());
            else if (token == "}") names.resize(scopes.back()), scopes.pop_back();
            else if (text.substr(0, 1) == ":") labels[token] = program.code.size(), basic_block++, next_token(text);
            else {
                Text rest = text.substr(0, text.find(';')), line(token.data(), token.size() + rest.size());
                text.remove_prefix(rest.size()), next_token(text);
                if (token == ".reg") declare_registers(rest);
                else if (token[0] != '.') read_instruction(line);
                else if (token != ".pragma") variables[Declaration(line).name] = place(Declaration(line));
            }
        }
        read_instruction("ret");
        for (auto [at, label] : branches) {
            if (!labels.count(label)) refuse("an unknown label", label);
            program.code[at].offsets[0] = labels[label];
        }
        assign_slots();
    }
};

}  // namespace

int bits_of(Text type) {
    if (type == "pred") return 1;
    if (type == "f16x2" || type == "bf16x2") return 32;
    if (type == "bf16") return 16;
    bool is_type = type.size() > 1 && strchr("busf", type[0]) && is_digit(type[1]);
    return is_type ? atoi(type.data() + 1) : 0;
}

int Program::constant(u64 value) {
    auto [known, is_new] = known_constants.emplace(value, ~(int)constants.size());
    for (int half = 0; half < 2 && is_new; half++)
        std::fill_n(constants.emplace_back().lanes, LANES, value >> 32 * half);
    return known->second;
}

bool Statement::take(Text modifier) {
    auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    return found != modifiers.end() && (modifiers.erase(found), true);
}

int Statement::take_one(std::initializer_list<Text> choices) {
    for (const Text& choice : choices)
        if (take(choice)) return &choice - choices.begin();
    return -1;
}

Text Statement::take_type() {
    for (Text modifier : modifiers)
        if (bits_of(modifier)) return take(modifier), modifier;
    return "none";
}

void Statement::append(u64 constant) { instruction.slots[instruction.operands++] = program.constant(constant); }

Kernel parse(const std::string& module, const std::string& name) {
    size_t entry = module.find(".entry " + name + "(");
    if (entry == NOWHERE) throw Fault{NOT_FOUND, "there is no such kernel"};
    size_t start = module.find('(', entry);
    auto program = std::make_shared<Program>();
    program->name = name, program->text = module.substr(start, module.find(".entry ", start) - start);
    Kernel kernel = {program};
    Parser(*program, Text(module).substr(0, module.find(".entry "))).read(kernel);
    for (size_t size : program->shared) kernel.static_shared_bytes += size;
    return kernel;
}

}  // namespace ptx
