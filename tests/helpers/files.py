"""Reading files as a small grey network takes them."""

from acclimate import Data, Preprocessing
from acclimate.data.loading import load_images

DIGITS = tuple("0123456789")


def read(source, classes=DIGITS, size=4, **options):
    data = Data(source, **options)
    return load_images(data, Preprocessing(size=size, channels=1), classes, labelled=None, usual_split="test")
