"""Detection of a text file's encoding, and transcoding to UTF-8."""

import codecs
import re
from copy import replace

from mtl.errors import MtlError, emit_warning
from mtl.tabular.io.archives import ScratchDirectory, SourceFile

_BLOCK_SIZE = 1 << 16
# A table has too few letters to distinguish other code pages, so those must be specified.
_DETECTED_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_NONSTANDARD_NEWLINE_REGEX = re.compile(r"\r\r+\n|\r(?=[^\n])")
_NON_ASCII_WORD_PATTERN = rb"\w{0,20}[\x80-\xff][\w\x80-\xff]{0,20}"
_ENCODING_HINT = "specify its encoding, such as --encoding cp1251 (encoding= in mtl.read)"


def transcode_to_utf8(
    file: SourceFile, encoding: str | None, scratch: ScratchDirectory
) -> SourceFile:
    """Return `file` if it is UTF-8 with LF or CRLF newlines, or else such a copy in `scratch`."""
    try:
        codec = codecs.lookup(encoding or _detect_encoding(file)).name.removesuffix("-sig")
        with file.path.open(encoding=codec, newline="\n") as source:
            if codec == "utf-8" and not _NONSTANDARD_NEWLINE_REGEX.search(source.read(_BLOCK_SIZE)):
                return file
            source.seek(0)
            path = scratch.create_file()
            with path.open("w", encoding="utf-8", newline="") as destination:
                while block := source.read(_BLOCK_SIZE) + source.readline(_BLOCK_SIZE):
                    destination.write(_NONSTANDARD_NEWLINE_REGEX.sub("\n", block))
    except (UnicodeError, LookupError) as error:
        raise build_decode_error(file) from error
    return replace(file, path=path)


def build_decode_error(file: SourceFile) -> MtlError:
    """Return the error for a `file` whose bytes cannot be decoded as text."""
    return MtlError(
        f"cannot read {file.name}: it is not a table in a supported format and text encoding. "
        f"Save it as UTF-8, or {_ENCODING_HINT}"
    )


def _detect_encoding(file: SourceFile) -> str:
    import chardet

    with file.path.open("rb") as stream:
        # A block of plain ASCII does not discriminate between the encodings.
        blocks = iter(lambda: stream.read(_BLOCK_SIZE), b"")
        sample = next((block for block in blocks if b"\0" in block or not block.isascii()), b"")
        sample += stream.read(_BLOCK_SIZE)
    result = chardet.detect(sample, include_encodings=_DETECTED_ENCODINGS, no_match_encoding=None)
    encoding = codecs.lookup(str(result["encoding"])).name
    if encoding == "cp1252" and (word_match := re.search(_NON_ASCII_WORD_PATTERN, sample)):
        example = word_match[0].decode(encoding, "replace")
        emit_warning(
            f'{file.name} is not Unicode, and was decoded as Windows-1252, as in "{example}". '
            f"If that text is incorrect, {_ENCODING_HINT}"
        )
    return encoding
