"""Small model folders with the kinds of tokenizer that real models have, and chat templates with their quirks."""

import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>", "<|turn|>", "<|done|>"]
TEXT = 'user assistant system tool: the cat sat on a mat.\nDogs ran far, café! <|/_>[]{}"?0123456789 bdkpvwxjqz'
KINDS = ["byte-level", "sentencepiece", "unigram", "wordpiece"]

PLAIN = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|done|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def library_tokenizer(kind):
    if kind == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    elif kind == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.BpeTrainer(special_tokens=SPECIAL)
    elif kind == "unigram":
        pieces = [(token, 0.0) for token in SPECIAL] + [(one, -3.0) for one in [*sorted(set(TEXT)), "▁", "▁the"]]
        tokenizer, trainer = Tokenizer(models.Unigram(pieces, 0)), None
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        tokenizer.add_special_tokens(SPECIAL)
    else:
        tokenizer = Tokenizer(models.WordPiece(unk_token="<unk>"))
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(special_tokens=SPECIAL)
    if trainer:
        trainer.show_progress = False
        tokenizer.train_from_iterator([TEXT], trainer)
    if kind == "sentencepiece":  # as in Llama 2's file
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def save_model(folder="source", kind="byte-level", template=PLAIN):
    """Each kind keeps its settings in other files, as models of different ages do."""
    tokenizer, folder = library_tokenizer(kind), Path(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=tokenizer.get_vocab_size() + 4, **sizes, max_position_embeddings=128)
    config.pad_token_id, config.initializer_range = 3, 0.5
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "padding_side": "left"}
    files = {"generation_config.json": {"eos_token_id": [2, 5], "do_sample": True, "temperature": 0.6}}
    if kind == "byte-level":
        settings |= names | {"added_tokens_decoder": {tokenizer.get_vocab_size(): {"content": "<x>", "special": True}}}
        if template:
            (folder / "chat_template.jinja").write_text(template)
            (folder / "additional_chat_templates").mkdir()
            (folder / "additional_chat_templates/short.jinja").write_text("{{ messages[0].content }}")
    elif kind == "sentencepiece":
        settings |= names | {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": template}
    elif kind == "unigram":
        settings["chat_template"] = [{"name": "default", "template": template}, {"name": "short", "template": "a"}]
        files["special_tokens_map.json"] = {name: {"content": text} for name, text in names.items()}
    else:
        tokenizer.enable_truncation(99)
        settings |= {"bos_token": "<s>", "sep_token": "</s>", "chat_template": template}
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, contents in (files | {"tokenizer_config.json": settings}).items():
        (folder / name).write_text(json.dumps(contents))
    return str(folder)


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_chats(path="chats.jsonl", count=20):
    return write_rows(path, [{"messages": chat(f"cat {n}?", "a mat" + "." * (n % 5))} for n in range(count)])
