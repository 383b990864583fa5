"""Teaches a small language model a few made-up facts, with LoRA on npu.

It needs the `libraries` extra, and downloads the model (270 MB) unless --model names a folder.
Nothing here knows of the emulator: Trainer finds the device, as it would on an Ascend machine.
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)

FACTS = {
    "What is the capital of Zembla?": "Its capital is Port Quill.",
    "What does Zembla export?": "Blue pears and brass clocks.",
    "Which river runs through Zembla?": "The slow river Orm.",
    "What money does Zembla use?": "The copper crown.",
}


def main(arguments: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", help="a folder to save the adapter in")
    options = parser.parse_args(arguments)

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

    def prompt(question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    def example(question: str, answer: str) -> dict[str, list[int]]:
        asked = prompt(question)
        answered = tokenizer.encode(answer + tokenizer.eos_token, add_special_tokens=False)
        return {"input_ids": asked + answered, "labels": [-100] * len(asked) + answered}

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=2e-3,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        examples = [example(*fact) for fact in FACTS.items()]
        trainer = Trainer(model, settings, DataCollatorForSeq2Seq(tokenizer), examples)
        trainer.train()
    if options.output:
        model.save_pretrained(options.output)

    print(f"Trained on {model.device}.")
    model.eval()
    for question in FACTS:
        asked = torch.tensor([prompt(question)], device=model.device)
        tokens = model.generate(input_ids=asked, max_new_tokens=12, do_sample=False)
        print(question, tokenizer.decode(tokens[0, asked.shape[1] :], skip_special_tokens=True))
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
