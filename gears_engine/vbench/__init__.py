"""Both ends of a VBench evaluation: its prompts, the folder that its evaluator reads, and its final scores."""
