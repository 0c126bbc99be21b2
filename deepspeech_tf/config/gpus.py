"""--gpus."""

from deepspeech_tf.errors import UserError


def choose_gpus(typed: str, visible: int) -> list[int]:
    """--gpus as CUDA's indices."""
    if typed.lower() in ("", "all"):
        return list(range(visible))
    words = typed.replace(",", " ").split()
    if not words or not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise UserError(f'--gpus takes different card numbers, as in 0,2, not "{typed}".')
    if max(map(int, words)) >= visible:
        there = "only card 0 is" if visible == 1 else f"only cards 0 to {visible - 1} are"
        raise UserError(f"--gpus {typed}: {there} visible. It names cards, not how many. Leave it out to use all.")
    return sorted(map(int, words))  # TensorFlow numbers them in that order
