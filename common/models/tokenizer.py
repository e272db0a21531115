"""Text to token ids and back, whole or as the ids arrive."""

from collections.abc import Iterable, Iterator, Sequence

from ..environment import missing
from .checkpoint import Checkpoint
from .files import read_json, read_text

INCOMPLETE = "\ufffd"  # what the bytes of half a character decode to
END_OF_TEXT = "<|endoftext|>"


class Tokenizer:
    """A checkpoint's tokenizer.json or, in older checkpoints, its vocab.json and merges.txt."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        import tokenizers

        if not tokenizers.__version__.startswith("0."):  # version 1 has another interface
            raise missing("tokenizers 0.x", "tokenizers<1")
        found = checkpoint.files.find("tokenizer.json", "vocab.json")
        whole = found if found and found.name == "tokenizer.json" else None
        vocabulary = None if whole else found
        merges = checkpoint.files.find("merges.txt") if vocabulary else None
        try:
            if whole:
                self._codec = tokenizers.Tokenizer.from_str(read_text(whole))
            elif vocabulary and merges:
                lines = read_text(merges).split("\n")
                pairs = [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]
                self._codec = tokenizers.ByteLevelBPETokenizer(read_json(vocabulary), pairs)
                if self._codec.token_to_id(END_OF_TEXT) is not None:
                    self._codec.add_special_tokens([END_OF_TEXT])
            else:
                raise ValueError("it has neither tokenizer.json nor vocab.json and merges.txt")
        except Exception as error:  # the library raises plain Exception
            raise ValueError(
                f"cannot load the tokenizer of {checkpoint.name!r}: {error}. generate_ids needs none"
            ) from None
        self._codec.no_truncation()
        self._codec.no_padding()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Some tokenizers add a start token. A chat template has written its own."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt is not valid Unicode: {error}") from None
        return self._codec.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._codec.decode(list(ids), skip_special_tokens=False)

    def pieces(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that ids add to those of `after`. A character split over tokens waits for its last byte."""
        shown = list(after)  # the ids of the last piece: some decoders spell a token by what precedes it
        waiting: list[int] = []
        for token in ids:
            waiting.append(token)
            piece = self._text_after(shown, waiting)
            if piece and not piece.endswith(INCOMPLETE):
                yield piece
                shown, waiting = waiting, []
        if piece := self._text_after(shown, waiting):
            yield piece

    def _text_after(self, shown: list[int], waiting: list[int]) -> str:
        return self.decode(shown + waiting)[len(self.decode(shown)) :]
