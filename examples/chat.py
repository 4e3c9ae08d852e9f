"""A streaming chat in four bits: ``./dev run python examples/chat.py [MODEL]``. Each line that you type is a turn."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import sol

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"
sol.config["precision"] = "int4"
model, tokenizer = sol.optimize(AutoModelForCausalLM.from_pretrained(name)), AutoTokenizer.from_pretrained(name)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
turns: list[dict[str, str]] = []
for line in filter(str.strip, sys.stdin):
    turns.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=256, streamer=streamer)[0, prompt["input_ids"].shape[1] :]
    turns.append({"role": "assistant", "content": tokenizer.decode(reply, skip_special_tokens=True)})
