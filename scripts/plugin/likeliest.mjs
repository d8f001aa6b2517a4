// Prints the five likeliest tokens after a prompt, with their probabilities, as node-llama-cpp finds them.
import { getLlama, LlamaLogLevel } from "node-llama-cpp";

const logger = (_, message) => console.error(message);
const llama = await getLlama({ gpu: false, build: "never", logLevel: LlamaLogLevel.debug, logger });
const model = await llama.loadModel({ modelPath: process.argv[2] });
const context = await model.createContext({ contextSize: 256, threads: 2 });
const prompt = model.tokenize("Count: one, two, three, four");
const results = await context.getSequence().controlledEvaluate([...prompt, [model.tokenize(",")[0], { generateNext: { probabilities: true } }]]);
console.log(JSON.stringify([...results.at(-1).next.probabilities].slice(0, 5)));
await llama.dispose();
