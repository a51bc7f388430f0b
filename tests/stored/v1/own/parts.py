from lmexp.models import Decoder


def model(vocab_size: int, width: int):
    return Decoder(vocab_size=vocab_size, width=width, layers=1, heads=2, mlp_width=width)
