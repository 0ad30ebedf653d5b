"""Writes the chat model for each contender, with prompts and `generate`'s answers to them."""

import itertools
import json

import torch

from benchmarks.plan import CHAT_CALLERS, NEW_TOKENS

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
# System messages and their questions. No two prompts begin alike, and two are spares.
CHATS = {
    "You teach geography at a small school.": (
        "Explain in detail how a river shapes the valley that it runs through over many years."
    ),
    "Answer as a patient baker would.": (
        "Describe every step of making a loaf of bread at home, from the flour to the oven."
    ),
    "Your readers are new to programming.": (
        "Explain at length what a database index is and why it makes some queries faster."
    ),
    "Write for children of about eight.": (
        "Tell a long story about a fox who finds a lantern in the forest one winter night."
    ),
    "Act as an experienced travel guide.": (
        "Plan three full days in Rome for a family that likes history, parks and good food."
    ),
    "Give careful advice on gardening.": (
        "What should I do through the year to grow healthy tomatoes on a sunny balcony?"
    ),
    "Speak as a historian of technology.": (
        "Describe in detail how the printing press changed the way that ideas spread in Europe."
    ),
    "Help people to prepare for work.": (
        "Give me a detailed list of tips for my first job interview at a large company."
    ),
    "Be a friendly running coach.": (
        "Write a training plan for a beginner who wants to run five kilometres by the summer."
    ),
    "Explain science in everyday words.": (
        "Why do we have seasons, and why are they opposite in the north and in the south?"
    ),
    "Draft polite letters for customers.": (
        "Write a full letter to my landlord about a heater that has been broken for two weeks."
    ),
    "Offer sensible advice about money.": (
        "How can a student make a monthly budget and keep to it? Please go through the steps."
    ),
    "Teach music to adult beginners.": (
        "Describe a good daily routine of practice for someone who has just bought a guitar."
    ),
    "Work as a guide in an aquarium.": (
        "Tell the visitors all about how coral reefs form and why so many animals live there."
    ),
    "Review software designs with care.": (
        "Compare in detail the advantages of one large program with those of many small services."
    ),
    "Reply as a calm family doctor.": (
        "What habits help a person to sleep better at night, and why does each of them work?"
    ),
    "Imagine that you repair bicycles.": (
        "Walk me through fixing a flat tyre at the side of the road, one step at a time."
    ),
    "Lecture on astronomy to the public.": (
        "Describe the whole life of a star like the Sun, from its birth to its final stage."
    ),
}
_NOISE = 1e-6  # A few of float32's last bits, which changes an answer no more than rounding does.


def write(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from benchmarks import gguf_file
    from benchmarks.models import copy_from_hub

    files = ["config.json", "generation_config.json", "model.safetensors", "*token*.json"]
    copy_from_hub(NAME, files, folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / "model")
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    gguf_file.write(model, tokenizer, torch.float32, folder / "float32.gguf")
    gguf_file.write(model, tokenizer, torch.float16, folder / "float16.gguf")
    (folder / "prompts.json").write_text(json.dumps(_prompts(model, tokenizer)))

    # sageserve may keep weights in 16 bits if they fit exactly. With this noise they do not.
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data *= 1 + _NOISE * torch.randn_like(weight)
    model.save_pretrained(folder / "float32" / "model")
    tokenizer.save_pretrained(folder / "float32" / "model")


def _prompts(model, tokenizer):
    """The chats whose answers do not end early."""
    answered = (_answer(model, tokenizer, *chat) for chat in CHATS.items())
    prompts = list(itertools.islice(filter(None, answered), CHAT_CALLERS))
    if len(prompts) < CHAT_CALLERS:
        raise ValueError(f"Only {len(prompts)} answers have {NEW_TOKENS} tokens. Add some chats.")
    return prompts


def _answer(model, tokenizer, system, user):
    """The prompt with its greedy answer, or None if that answer ends early."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(text, return_tensors="pt")
    length = inputs.input_ids.shape[1]
    new = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0, length:]
    if tokenizer.eos_token_id in new:
        return None
    return {"messages": messages, "text": text, "tokens": length, "answer": tokenizer.decode(new)}
