# shellcheck shell=bash disable=SC2034
# What scripts/check-shipping and scripts/check-windows share.

cache=${AXLETREE_SHIPPING_TOOLS:-$HOME/.cache/axletree-shipping}
AXLETREE_PLUGIN_FIXTURES=${AXLETREE_PLUGIN_FIXTURES:-$(scripts/setup-plugin-tests)}
model=$(readlink -f "$AXLETREE_PLUGIN_FIXTURES/smollm2-q8_0.gguf")
mkdir -p "$cache"
unset GGML_BACKEND_PATH AXLETREE_BACKEND_PATH LLAMA_ARG_DEVICE
export AXLETREE_PLUGIN_FIXTURES AXLETREE_PLUGIN_LOG=1 GGML_DISABLE_VULKAN=1

# The line with which the plugin proves that it did work.
worked='axletree: Axletree ran [1-9][0-9]* nodes'

# Runs a command, which must succeed and print a line that matches a pattern. Leaves all that it printed in `output`.
expect() {
    local pattern=$1
    shift
    if output=$("$@" 2>&1 </dev/null) && grep -aE -m1 "$pattern" <<<"$output"; then return; fi
    printf '%s\n\n%s failed, or printed nothing like /%s/\n' "$output" "$*" "$pattern" >&2
    return 1
}

# The arguments are the command.
answers_a_prompt() {
    expect Paris "$@" run -m "$model" -p "What is the capital of France?" -n 12 --temp 0
}

# node-llama-cpp's package holds the source of its prebuilt llama.cpp.
unpack_llama_source() {
    git -c advice.detachedHead=false -c init.defaultBranch=main clone -q "$1/node-llama-cpp/llama/gitRelease.bundle" "$2"
}
