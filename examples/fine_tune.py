"""Fine-tune all-MiniLM-L6-v2, loaded from its ONNX file, to route support messages, and save the result as ONNX."""

import argparse

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import plait as pt
from plait import nn

REPOSITORY, STEPS = "Xenova/all-MiniLM-L6-v2", 20

MESSAGES = {
    "billing": [
        "I was charged twice this month.",
        "Please send me last year's invoices.",
        "How do I change the card that I pay with?",
        "The refund has not reached my bank.",
    ],
    "shipping": [
        "My parcel has not arrived.",
        "Can you deliver on a Saturday?",
        "The tracking page has not changed for a week.",
        "The courier left the box at the wrong house.",
    ],
    "accounts": [
        "I forgot my password.",
        "The sign-in code never comes.",
        "How do I change my user name?",
        "Please delete my profile.",
    ],
}
TEAMS = list(MESSAGES)
UNSEEN = {
    "Why is my bill higher than the quoted price?": "billing",
    "When will the package get here?": "shipping",
    "I am locked out and cannot log in.": "accounts",
}


def tokenized(texts):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest text
    encodings = tokenizer.encode_batch(texts)
    return pt.asarray([each.ids for each in encodings]), pt.asarray([each.attention_mask for each in encodings])


class Router(nn.Module):
    def __init__(self):
        self.encoder = pt.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        self.head = nn.Linear(384, len(TEAMS))

    def __call__(self, ids, mask):
        states = self.encoder(input_ids=ids, attention_mask=mask, token_type_ids=pt.zeros_like(ids))
        total = pt.sum(states["last_hidden_state"] * mask[..., None], 1)
        return {"logits": self.head(total / pt.sum(mask, 1, keepdims=True))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="router.onnx", help="a name that ends in .onnx or .plait")
    output = parser.parse_args().output
    pt.random.seed(0)
    ids, mask = tokenized([text for texts in MESSAGES.values() for text in texts])
    labels = pt.asarray([n for n, texts in enumerate(MESSAGES.values()) for _ in texts])
    model = Router()
    gentle, brisk = pt.optim.AdamW(model.encoder, lr=3e-5), pt.optim.AdamW(model.head, lr=3e-3)

    @pt.function
    def train_step():
        loss, grads = pt.value_and_grad(lambda m: nn.cross_entropy(m(ids, mask)["logits"], labels))(model)
        gentle.update(grads.encoder)
        brisk.update(grads.head)
        return loss

    for step in range(STEPS + 1):
        loss = train_step()
        if step % 5 == 0:
            print(f"step {step} loss {loss:.3f}")

    tokens = pt.Spec(("batch", "time"), pt.int64)
    pt.save(output, model, tokens, tokens)
    choices = pt.load(output)(*tokenized(list(UNSEEN)))["logits"].argmax(-1).tolist()
    print(f"{output} routes these messages, which it has not seen:")
    for text, choice in zip(UNSEEN, choices, strict=True):
        print(f"{TEAMS[choice]:>10}  {text}")


if __name__ == "__main__":
    main()
