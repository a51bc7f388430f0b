"""GRPO through LoRA with TRL, without vLLM. It has lmexp's prompts in each step, and draws replies of its own."""

from common import load_model, load_steps, parser
from datasets import Dataset
from hf_trainer import LogLosses, settings
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

GROUP_SIZE, MOST_TOKENS = 8, 64


def says_total(completions: list[str], **_: object) -> list[float]:
    return [float("total" in text) for text in completions]


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    steps, tokenizer = load_steps(args.inputs), AutoTokenizer.from_pretrained(args.inputs / "model")
    prompts = Dataset.from_list([{"prompt": tokenizer.decode(row["input_ids"])} for rows in steps for row in rows])
    config = GRPOConfig(
        **settings(args, GROUP_SIZE * len(steps[0]), autocast=False),
        num_generations=GROUP_SIZE,
        max_completion_length=MOST_TOKENS,
        shuffle_dataset=False,
        generation_kwargs={"use_cache": True},
    )
    trainer = GRPOTrainer(load_model(args), says_total, config, prompts, processing_class=tokenizer)
    trainer.add_callback(LogLosses())
    trainer.train()
