"""Fine-tunes DistilBERT with the Trainer of transformers: ``./dev run python examples/fine_tune.py``.

The task is to tell whether a made-up review is kind, for adjectives that the model has not been trained on.
"""

import itertools
import tempfile
from typing import Any

import transformers

import sol

NAME = "distilbert/distilbert-base-uncased"
SUBJECTS = ["The film", "This book", "Our dinner", "The whole evening", "Her latest album", "The service at the hotel"]
VERBS = ["was", "is really", "turned out to be", "struck me as"]
ADJECTIVES = [
    ["awful", "dull", "terrible", "poor", "boring", "dreadful", "disappointing", "bad"],
    ["great", "lovely", "superb", "good", "charming", "wonderful", "delightful", "excellent"],
]


def reviews(tokenizer: Any, adjectives: slice) -> list[dict[str, Any]]:
    return [
        {**tokenizer(f"{subject} {verb} {adjective}."), "labels": label}
        for label, words in enumerate(ADJECTIVES)
        for subject, verb, adjective in itertools.product(SUBJECTS, VERBS, words[adjectives])
    ]


def accuracy(outcome: Any) -> dict[str, float]:
    return {"accuracy": float((outcome.predictions.argmax(1) == outcome.label_ids).mean())}


def pretrained() -> Any:
    transformers.set_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME)


def fine_tune(model: Any) -> tuple[list[float], float]:
    """Returns each step's loss, and the accuracy at the end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, num_train_epochs=1, logging_steps=1, save_strategy="no", use_cpu=True, report_to="none"
        )
        trainer = transformers.Trainer(
            model,
            settings,
            train_dataset=reviews(tokenizer, slice(5)),
            eval_dataset=reviews(tokenizer, slice(5, None)),
            processing_class=tokenizer,
            compute_metrics=accuracy,
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return losses, trainer.evaluate()["eval_accuracy"]


if __name__ == "__main__":
    print(f"accuracy: {fine_tune(sol.optimize(pretrained()))[1]:.1%}")
    print(sol.stats())
