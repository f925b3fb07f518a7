"""Reward functions for prompts.jsonl. Those that you have from TRL or verl can take their place as they are."""

import re


def correct(completions: list[str], answer: list[str], **kwargs: object) -> list[float]:
    """Has TRL's signature. It gets a group's replies, and each column of the data as a list."""
    named = [re.findall(r"Answer: (\w+)", completion) for completion in completions]
    return [float(names[-1:] == [truth]) for names, truth in zip(named, answer, strict=True)]


def well_formed(data_source: str, solution_str: str, ground_truth: str, extra_info: object) -> dict[str, float]:
    """Has verl's signature. It gets one reply, and the further numbers that it returns are logged."""
    return {"score": float("Answer:" in solution_str), "characters": len(solution_str)}
