"""Writes answers.json. It needs sentence-transformers, and with it transformers and PyTorch.

python -P tests/text/record_answers.py
"""

import json
from pathlib import Path

import sentence_transformers
import transformers

TEXTS = [
    "The bread was stale.",
    "",
    "  Où est la gare ? 駅はどこですか 🙂\n",
    "A [SEP] token, and\ta tab",
    "The committee met again to weigh the evidence, and then adjourned. " * 40,
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Ça n'a rien à voir.",
    "Many people live in cities, and more move there each year. " * 60,
]
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "You translate into Chinese."},
        {"role": "user", "content": "Good morning"},
        {"role": "assistant", "content": "早上好"},
        {"role": "user", "content": "Thank you very much"},
    ],
    [
        {
            "role": "user",
            "content": "Summarise this. " + "The tide came in and went out again. " * 16,
        }
    ],
]
MAX_TOKENS = 16


def rounded(array):
    return array.astype(float).round(6).tolist()


def chat_answers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    for messages in CHATS:
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        new = model.generate(**inputs, do_sample=False, max_new_tokens=MAX_TOKENS)[0, length:]
        yield {
            "messages": messages,
            "text": tokenizer.decode(new, skip_special_tokens=True).rstrip("\ufffd"),
            "prompt_tokens": length,
            "completion_tokens": len(new),
            "finish_reason": "stop" if new[-1] == tokenizer.eos_token_id else "length",
        }


def main():
    embedder = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    reranker = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    answers = {
        "made_with": [
            f"{m.__name__} {m.__version__}" for m in (sentence_transformers, transformers)
        ],
        "texts": TEXTS,
        "token_count": int(embedder.tokenize(TEXTS)["attention_mask"].sum()),
        "vectors": rounded(embedder.encode(TEXTS)),
        "query": QUERY,
        "documents": DOCUMENTS,
        "scores": rounded(reranker.predict([(QUERY, document) for document in DOCUMENTS])),
        "max_tokens": MAX_TOKENS,
        "chats": list(chat_answers("HuggingFaceTB/SmolLM2-135M-Instruct")),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in answers.items())
    Path(__file__).with_name("answers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
