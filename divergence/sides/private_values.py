"""Which of a model's options may be written down, and what stands for the others."""

from __future__ import annotations

import hashlib
import re

_SECRET_NAME = re.compile(
    r"(?i:token|secret|password|passwd|passphrase|credentials?|apikey)$|Key$|(?i:(^|[\W_])(key|pin|auth|pwd))$"
)
_LONGEST_NUMBER = 10**8  # from here on, a whole number is more likely an account or a code than a size
# The words among which the frameworks' own layers choose. Any other text may be private.
_CHOICES = re.compile(
    r"""(leaky_?|hard_?|soft_?|log_?|sparse_?|quick_|[cersgp]|si|swi|ge|re)?
        (e?lu6?|tanh|sigmoid|softmax|max|plus|sign|shrink|swish|mish|glu|silu|relu|gelu)
        (_new|_fast|_shrink|_pytorch_tanh)?
    | exponential | squareplus | threshold | identity | none | auto | default | exact
    | same | valid | causal | zeros | constant | reflect | replicate | circular | wrap | border | symmetric
    | nearest | (bi|tri)?linear | (bi)?cubic | area | left | right | pre | post | first | last | cls
    | sum | mean | batchmean | avg | average | ave | min | mul | concat | dot | l1 | l2
    | (batch|layer|group|instance|rms)(_?norm)? | lstm | gru | rnn_tanh | rnn_relu
    | int | count | (one|multi)_hot | tf_idf | horizontal | vertical | horizontal_and_vertical
    | absolute | relative | rotary | eager | sdpa | flash | train | eval
    | longest(_first)? | max_length | do_not_(pad|truncate) | only_(first|second) | yarn | dynamic | llama3
    | scaled_linear | squaredcos_cap_v2 | epsilon | sample | v_prediction | leading | trailing | linspace
    | fixed_(small|large)(_log)? | learned(_range)? | channels_(first|last)
    | (multi|single)_label_classification | regression""",
    re.VERBOSE | re.IGNORECASE,
)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_secret_number(name: str, number: int) -> bool:
    return is_secret_name(name) or abs(number) >= _LONGEST_NUMBER


def is_common_choice(text: str) -> bool:
    """Such as "tanh" or "same"."""
    return bool(_CHOICES.fullmatch(text))


def digest(text: str) -> str:
    """Enough to show that a text has changed, and too short to tell what it was."""
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:4]


def folder_in_words(name: str) -> str:
    """For a model that is saved as a folder."""
    return f"folder {digest(name)}"


def without_private_text(words: str) -> str:
    """Options in words, with a digest for each quoted text that is no common choice."""

    def shown(quoted: re.Match[str]) -> str:
        return quoted[0] if is_common_choice(quoted[2]) else f"text {digest(quoted[2])}"

    return re.sub(r"""(?<!\w)(['"])(.*?)\1""", shown, words)
