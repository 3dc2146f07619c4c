"""The sites that `auto` is tuned on, and those that are reported. They share no image or trained network."""

from collections.abc import Iterator

from acclimate.studies.label_free.sites import ONE_CLASS, SitePlan, plans

TINY_VIT, DEIT = "vit_tiny_patch16_224.augreg_in21k_ft_in1k", "deit_tiny_patch16_224.fb_in1k"
MOBILE, CONVNEXT = "mobilenetv3_small_100.lamb_in1k", "convnext_atto.d2_in1k"
# A source, a network, the site's data, its corruption, its mixes, and the images at each site.
Row = tuple[str, str, str, str, str, int]
FITTING: list[Row] = [
    ("svhn", "plain", "svhn", "shot_noise:4", "even missing", 300),
    ("svhn", "plain", "svhn", "impulse_noise:4", "skewed dominant", 300),
    ("svhn", "group", "svhn", "impulse_noise:3", "even missing", 300),
    ("day patches", "plain", "dusk patches", "", "even skewed missing dominant", 300),
    ("day patches", "plain", "day patches", "gaussian_noise:3", "even missing", 300),
    ("day patches", "plain", "day patches", "fog:2", "skewed single", 300),
    ("amazon", TINY_VIT, "webcam", "", "even skewed missing", 256),
    ("amazon", TINY_VIT, "dslr", "", "even skewed missing", 200),
    ("amazon", TINY_VIT, "webcam", "gaussian_noise:2", "even missing", 200),
    ("webcam", TINY_VIT, "amazon", "", "even skewed missing dominant", 256),
    ("webcam", TINY_VIT, "dslr", "", "even missing", 200),
    ("amazon", MOBILE, "dslr", "", "even skewed missing", 200),
    ("imagenet", TINY_VIT, "imagenet", "gaussian_noise:2", "even missing", 160),
    ("imagenet", TINY_VIT, "imagenet", "contrast:4", "skewed", 160),
    ("imagenet", TINY_VIT, "imagenet", "motion_blur:2", "even", 160),
]
# Other networks, and corruptions that neither the fitting part nor the camera of `rehearse` has.
FRESH: list[Row] = [
    ("svhn", "residual", "mnist", "", "even dominant", 300),
    ("svhn", "residual", "svhn", "speckle_noise:4", "skewed", 300),
    ("svhn", "residual", "svhn", "", "dominant", 300),
    ("usps", "layer", "mnist", "", "missing", 300),
    ("usps", "layer", "usps", "frost:2", "even", 300),
    ("pbc", "residual", "bccd", "", "even dominant", 300),
    ("pbc", "residual", "raabin", "", "missing", 300),
    ("pbc", "residual", "pbc", "snow:2", "skewed", 300),
    ("day patches", "residual", "dusk patches", "", "even dominant", 300),
    ("day patches", "residual", "day patches", "spatter:3", "missing", 300),
    ("day", "segmenter", "dusk", "", "even", 60),
    ("day", "segmenter", "day", "frost:1", "even", 57),
    ("amazon", DEIT, "webcam", "", "even missing", 128),
    ("amazon", DEIT, "dslr", "", "skewed", 128),
    ("imagenet", DEIT, "imagenet", "speckle_noise:3", "even", 100),
    ("imagenet", DEIT, "imagenet", "", "missing", 100),
    ("dslr", CONVNEXT, "amazon", "", "even dominant", 128),
    ("imagenet", MOBILE, "imagenet", "frost:2", "skewed", 100),
]


def fitting() -> Iterator[SitePlan]:
    """The tuning half, where each small network also meets its shifts with nearly only one class."""
    for plan in plans("tune"):
        yield plan
        if plan.mix == "even" and plan.shifted and plan.seen == 400:
            for mix in ONE_CLASS:
                yield SitePlan("tune", plan.source, plan.net, plan.data, plan.corruption, mix, 200, 200)
    yield from _planned(FITTING, fresh=False)


def every_site() -> list[SitePlan]:
    return [*_planned(FRESH, fresh=True), *plans("report"), *fitting()]


def _planned(rows: list[Row], fresh: bool) -> Iterator[SitePlan]:
    for source, net, data, corruption, mixes, count in rows:
        for mix in mixes.split():
            yield SitePlan("report" if fresh else "tune", source, net, data, corruption, mix, count, count, fresh)
