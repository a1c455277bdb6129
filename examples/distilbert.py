"""Judge the mood of sentences with the pretrained DistilBERT, through torch.compile(backend="lightsched")."""

from __future__ import annotations

from pretrained import argument_parser, classify
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Of unequal lengths, so that the attention mask matters.
SENTENCES = ["The kernels were quick to build and a pleasure to read.", "A dull, slow film."]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(NAME)(
        arguments.sentences, padding=True, truncation=True, return_tensors="pt"
    )
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    classify(AutoModelForSequenceClassification.from_pretrained(NAME), inputs, arguments)


if __name__ == "__main__":
    main()
