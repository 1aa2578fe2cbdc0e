"""Files of text, conversations or tokens, or a mixture of them, as a source of batches."""

import math
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.batch import Batch
from zoo.components.roles import Decoder, accepts
from zoo.data import conversations, corpora
from zoo.data.chat_template import ChatTemplate, for_conversations, with_switches, with_template
from zoo.data.corpus import Corpus
from zoo.data.mixture import Mixture
from zoo.data.samples import ConversationEncoder
from zoo.data.store import open_store
from zoo.data.store_files import TokenStore, distinct_ids
from zoo.data.tokenising import train_bpe
from zoo.data.tokenizers import ByteTokenizer, LibraryTokenizer, Tokenizer, with_special_tokens
from zoo.data.windows import Windows, cut, without_padding
from zoo.errors import ZooError, printable, require_share, require_within
from zoo.files import local_path
from zoo.hashing import fingerprint
from zoo.models.vocabulary import grow_vocabulary
from zoo.training.source import BatchSource
from zoo.training.validation import ValidationSet
from zoo.values import coerced

# These arguments count towards a run's identity only through the text and the tokenizer that they give.
_SEEN_IN_THE_TOKENS = {"path", "val_path", "val_share", "field", "encoding", "conversations"}
_SEEN_IN_THE_TOKENS |= {"chat_template", "chat_template_kwargs", "special_tokens", "tokenizer", "vocab_size"}


class TextData(BatchSource):
    """Text, conversations or ready tokens from files, tokenised once and served as windows.

    Args:
        path: A file, folder or glob, or a list of {path, weight} to mix; by default the standard library's source.
        val_path: Validation text, in place of a held-out share.
        val_share: The last share of the text, which is held out.
        field: The field or column that holds the text; text by default.
        encoding: The files' text encoding.
        conversations: Whether the rows are conversations; by default the first row decides.
        chat_template: A Jinja file that replaces the model's chat template.
        chat_template_kwargs: The chat template's switches, such as {enable_thinking: false}.
        drop: What to leave out of conversations on purpose: reasoning, tools, or a list of both.
        special_tokens: Markers to add to the tokenizer and the model, for answers to write: ["<think>", "</think>"].
        tokenizer: bytes, bpe (trained here), a hub name or a tokenizer.json.
        vocab_size: The size of a trained BPE; 4096 by default.
        seq_len: Tokens per sequence; the model's context_length by default.
        global_batch_size: Sequences, or preference pairs, per optimizer step, over all devices.
        micro_batch_size: The most sequences in one forward pass; by default a device's whole share.
        mask_documents: Whether attention stays within each document.
    """

    @coerced
    def __init__(
        self,
        path: str | Path | list[Any] | None = None,
        *,
        val_path: str | Path | None = None,
        val_share: float = 0.1,
        field: str | None = None,
        encoding: str = "utf-8",
        conversations: bool | None = None,
        chat_template: str | Path | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        drop: str | list[str] | None = None,
        special_tokens: list[str] | None = None,
        tokenizer: str | Path | Tokenizer = "bytes",
        vocab_size: int | None = None,
        seq_len: int | None = None,
        global_batch_size: int = 16,
        micro_batch_size: int | None = None,
        mask_documents: bool = False,
    ) -> None:
        super().__init__(seq_len, global_batch_size, micro_batch_size)
        require_share(val_share=val_share)
        if val_path is not None and val_share != Corpus.val_share:
            raise ZooError("data.val_path takes the place of data.val_share, so set only one of the two.")
        if vocab_size is not None:
            require_within(ByteTokenizer.vocab_size, 2**24, vocab_size=vocab_size)
            if tokenizer != "bpe":
                raise ZooError("data.vocab_size is the size of a trained BPE. Also set --data.tokenizer bpe.")
        self._is_mixture = isinstance(path, list)
        only_path = None if path is None or self._is_mixture else str(path)
        val_path = None if val_path is None else str(val_path)
        self.corpus = Corpus(only_path, val_path, val_share, field, encoding, conversations)
        self._listed = corpora.from_list(path, self.corpus) if isinstance(path, list) else [self.corpus]
        self._template = None if chat_template is None else str(local_path(chat_template).absolute())
        self._switches = chat_template_kwargs
        self._drop = sorted({drop} if isinstance(drop, str) else set(drop or ()))
        self._special_tokens = list(special_tokens or ())
        self._date: str | None = None
        self._cut: list[Windows] = []
        self._tokenizer: Any = tokenizer
        self._vocab_size = vocab_size
        self.mask_documents = bool(mask_documents)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """With conversations it has a chat template, which is saved with the model."""
        tokenizer = self._open_tokenizer()
        if self.has_conversations:
            tokenizer = with_template(with_special_tokens(tokenizer, self._special_tokens), self._template)
            return for_conversations(with_switches(tokenizer, self._switches), self._date)
        given = {"chat_template_kwargs": self._switches, "drop": self._drop, "special_tokens": self._special_tokens}
        for name, value in (given | {"chat_template": self._template}).items():
            if value:
                raise ZooError(f"data.{name} is for conversations, and data.path holds none. Leave it out.")
        return tokenizer

    @property
    def has_conversations(self) -> bool:
        return any(corpus.is_chat for corpus in self._corpora)

    @cached_property
    def has_pairs(self) -> bool:
        are_pairs = {corpus.kind == "pairs" for corpus in self._corpora}
        if len(are_pairs) > 1:
            raise ZooError("data.path mixes preference pairs with other data. Train on them in a run of their own.")
        return are_pairs.pop()

    @property
    def tokens_per_step(self) -> int:
        return round(self.windows.mean_tokens * self.global_batch_size)

    @property
    def has_documents(self) -> bool:
        """Whether attention must stay within documents: with `mask_documents`, and between packed samples."""
        return self.mask_documents or any(corpus.is_packed for corpus in self._corpora)

    def system_prompt(self) -> str | None:
        """The one that the first conversations of each corpus share, if they do."""
        chats = [conversations.read(one.sources, one.column) for one in self._corpora if one.kind == "conversations"]
        firsts = {(one.messages[0]["role"], one.messages[0]["content"]) for rows in chats for one in islice(rows, 100)}
        role, content = firsts.pop() if len(firsts) == 1 else (None, None)
        return content if role == "system" else None

    def template_tokens(self) -> list[int]:
        """The added tokens in the training conversations, apart from the start token, which every model knows."""
        if not self.has_conversations:
            return []
        tokenizer = self.tokenizer
        added = {*ChatTemplate(tokenizer).added_tokens.values()} - {*tokenizer.start} | {*tokenizer.end_tokens}
        streams = [part.store.train.tokens for part in self.parts if part.corpus.kind == "conversations"]
        return sorted(added & set().union(*map(distinct_ids, streams)))

    @property
    def store(self) -> TokenStore:
        """The tokens of the first corpus."""
        return self._stores[0]

    @property
    def warning(self) -> str | None:
        """Why scores on this data cannot be trusted, if they cannot."""
        if not self._validated:
            return "Nothing is held out: all of the validation data occurs in training too. Remove the repeats."
        return next((store.warning for store in self._stores if store.warning), None)

    @property
    def windows(self) -> Windows | Mixture:
        if not self._cut or self._cut[0].seq_len != self.seq_len:
            self._cut = cut(self._corpora, self._stores, self.seq_len, self.mask_documents)
            self._windows = Mixture(self._cut) if self._is_mixture else self._cut[0]
        return self._windows

    @property
    def n_windows(self) -> int:
        return min(self.windows.n_training, self.max_windows or self.windows.n_training)

    def options(self) -> dict[str, Any]:
        """The arguments that make this again, from any folder. A tokenizer that was given as an object is None."""
        listed = {"path": list(map(corpora.as_item, self._listed))} if self._is_mixture else {}
        own = {
            "conversations": self.corpus.conversations,
            "chat_template": self._template,
            "chat_template_kwargs": self._switches,
            "drop": self._drop or None,
            "special_tokens": self._special_tokens or None,
            "tokenizer": self._tokenizer if isinstance(self._tokenizer, str) else None,
            "vocab_size": self._vocab_size,
            "seq_len": self.seq_len,
            "global_batch_size": self.global_batch_size,
            "micro_batch_size": self.micro_batch_size,
            "mask_documents": self.mask_documents,
        }
        return self.corpus.options() | listed | own

    def fit_to(self, net: Decoder, training: bool = True) -> None:
        super().fit_to(net, training)
        size = getattr(net, "vocab_size", math.inf)
        if training and size < self.tokenizer.vocab_size <= size + len(self._special_tokens):
            if self.has_pairs:
                raise ZooError("Pairs cannot teach a model new tokens. Add data.special_tokens in an earlier run.")
            grow_vocabulary(net, self.tokenizer.vocab_size)
        if (size := getattr(net, "vocab_size", math.inf)) < self.tokenizer.vocab_size:
            raise ZooError(f"The model's vocab_size is {size}, but data.tokenizer has {self.tokenizer.vocab_size} ids.")
        if self.has_documents and not accepts(net, "documents"):
            cause = "data.mask_documents" if self.mask_documents else "Packing conversations"
            raise ZooError(f"{cause} needs {type(net).__name__}.forward to take `documents`.")
        for part in self.parts:
            part.require_enough(training)
        if not (training or self._validated):
            raise ZooError(f"{self.warning}")

    def training_batch(self, numbers: range) -> Batch:
        batch = self.windows.training_batch(numbers, self.n_windows, self.seed)
        return without_padding(batch) if self.has_pairs else batch

    @property
    def n_validation_windows(self) -> int:
        return sum(part.n_validation for part in self.parts)

    def validation_batch(self, numbers: range) -> Batch:
        if self._is_mixture:
            raise ZooError("A mixture has no single validation split. `val_dataloader` has a loader for each corpus.")
        return self.parts[0].validation_batch(numbers)

    def val_dataloader(self) -> Any:
        """For a mixture, a loader for each corpus."""
        loaders = [self.validation_loader(part.validation_batch, part.n_validation) for part in self._validated]
        return loaders[0] if loaders and not self._is_mixture else loaders

    @property
    def tokens_per_byte(self) -> float | None:
        return None if self._is_mixture else self.parts[0].tokens_per_byte

    def validation_sets(self) -> list[ValidationSet]:
        if not isinstance(self.windows, Mixture):
            return super().validation_sets()
        shares = dict(zip(self.parts, self.windows.shares, strict=True))
        total = sum(shares[part] for part in self._validated)
        return [
            ValidationSet(one.corpus.name, float(shares[one] / total), one.tokens_per_byte) for one in self._validated
        ]

    @property
    def scored_digest(self) -> str:
        """A hash of the text that validation scores. Two scores compare only if it is the same."""
        left_out = [sorted(set(part.store.val.documents["hash"][~part.is_scored].tolist())) for part in self.parts]
        return fingerprint([self.windows.val_digest, left_out])

    def identity(self) -> dict[str, Any]:
        tokenizer = "bytes" if self.tokenizer.vocab_size == 257 else fingerprint(self.tokenizer.identity())
        given = {name: value for name, value in self.arguments().items() if name not in _SEEN_IN_THE_TOKENS}
        if self.has_conversations:
            given["chat_template"] = fingerprint(self.tokenizer.settings.templates)
        if any(hashes := [store.ids_hash for store in self._stores]):
            given["path (all of its ids)"] = fingerprint(hashes)
        given["drop"] = self._drop or None
        if isinstance(self.windows, Mixture):
            given["path (its shares)"] = [float(share) for share in self.windows.shares]
        return given | {
            "path (its text)": self.windows.train_digest,
            "val_path (its text)": self.windows.val_digest,
            "tokenizer": tokenizer,
            "seq_len": self.seq_len,
            "global_batch_size": self.global_batch_size,
            "mask_documents": self.mask_documents,
        }

    @property
    def date(self) -> str | None:
        return self.tokenizer.settings.date if self.has_conversations else None

    def use_date(self, date: str) -> None:
        self._date, self._cut = date, []
        for name in ("tokenizer", "_stores"):
            vars(self).pop(name, None)

    def notes(self) -> list[str]:
        notes = []
        for part in self.parts:
            corpus = part.corpus
            notes += [f"{corpus.name}: {note}" if self._is_mixture else note for note in part.notes()]
            could_be_either = corpus.kind == "text" and corpus.conversations is None and not corpus.field
            if could_be_either and conversations.as_conversations(corpus, is_wanted=True):
                notes.append(f"The rows of {corpus} are conversations too. To train so, set data.conversations true.")
        return list(map(printable, notes))

    def plan(self, max_steps: int) -> list[str]:
        if not isinstance(self.windows, Mixture) or self.max_windows:
            return []
        return [self.windows.epochs(max_steps * self.global_batch_size)]

    def __str__(self) -> str:
        return printable(str(self.windows))

    @cached_property
    def _corpora(self) -> list[Corpus]:
        return corpora.resolve(self._listed)

    @cached_property
    def _stores(self) -> list[TokenStore]:
        encoder = ConversationEncoder(self.tokenizer, self._drop) if self.has_conversations else None
        # Training a BPE on text has built that text's store.
        bpe_text = self._heaviest if self._bpe_size and self._heaviest.kind == "text" else None
        return [
            open_store(corpus, self._bpe_size if corpus is bpe_text else self.tokenizer, encoder)
            for corpus in self._corpora
        ]

    @property
    def parts(self) -> list[Windows]:
        """The windows of each corpus."""
        return self.windows.parts if isinstance(self.windows, Mixture) else [self.windows]

    @property
    def _validated(self) -> list[Windows]:
        return [part for part in self.parts if not part.is_all_seen]

    @property
    def _heaviest(self) -> Corpus:
        return max(self._corpora, key=lambda corpus: corpus.weight)

    @property
    def _bpe_size(self) -> int:
        return (self._vocab_size or 4096) if self._tokenizer == "bpe" else 0

    def _open_tokenizer(self) -> Tokenizer:
        if not isinstance(self._tokenizer, str):
            return self._tokenizer
        if self._bpe_size:
            corpus, size = self._heaviest, self._bpe_size
            if not (corpus.kind == "text" or corpus.is_chat):
                raise ZooError(f"{corpus} is tokenised already. Set data.tokenizer to the tokenizer that wrote it.")
            return open_store(corpus, size).tokenizer if corpus.kind == "text" else train_bpe(corpus, size)
        try:
            return ByteTokenizer() if self._tokenizer == "bytes" else LibraryTokenizer.open(self._tokenizer)
        except ZooError as error:
            raise ZooError(f"data.tokenizer takes bytes, bpe, a hub name or a tokenizer.json.\n{error}") from None
