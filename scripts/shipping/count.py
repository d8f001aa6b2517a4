"""Has llama-cpp-python go on counting, after the one call that switches it to Axletree.

count.py MODEL
"""

import sys

import axletree
import llama_cpp

axletree.use_in_llama_cpp()
model = llama_cpp.Llama(sys.argv[1], n_threads=2, n_threads_batch=2, verbose=False)
print(model("Count: one, two, three, four,", max_tokens=4, temperature=0)["choices"][0]["text"])
model.close()
