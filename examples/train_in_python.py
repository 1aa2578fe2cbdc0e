"""Training with no command line. Run it again after an interruption, and it resumes."""

from functools import partial

import torch

import zoo
from zoo.training import LanguageModel, TextData, fit


def main(path: str | None = None, steps: int = 200) -> str:
    torch.manual_seed(0)
    data = TextData(path, global_batch_size=16)
    block = partial(zoo.TransformerDecoderBlock, norm=zoo.RMSNorm, mlp=partial(zoo.MLP, activation="relu2"))
    net = zoo.GPT(data.tokenizer.vocab_size, 64, 2, 2, 64, block=block, positions=zoo.RotaryPositions)
    folder = fit(LanguageModel(net), data, max_steps=steps)

    net, tokenizer = zoo.load(folder)
    [ids] = zoo.generate(net, [tokenizer.encode("def ")], max_new_tokens=60, temperature=0.7)
    return "def " + tokenizer.decode(ids)


if __name__ == "__main__":
    print(main())
