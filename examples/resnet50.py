"""Classify a picture with the pretrained ResNet-50, through torch.compile(backend="lightsched")."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from pretrained import argument_parser, classify
from transformers import AutoModelForImageClassification

SIDE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, by channel


def drawn_clock() -> Image.Image:
    picture = Image.new("RGB", (SIDE, SIDE), "tan")
    draw, centre = ImageDraw.Draw(picture), np.array([SIDE / 2, SIDE / 2])
    draw.circle(tuple(centre), 100, fill="white", outline="black", width=8)
    for hour in range(1, 13):
        direction = np.array([np.sin(hour * np.pi / 6), -np.cos(hour * np.pi / 6)])
        draw.text(tuple(centre + 76 * direction), str(hour), fill="black", anchor="mm", font_size=20)
        if length := {10: 42, 2: 62}.get(hour):
            draw.line([tuple(centre), tuple(centre + length * direction)], fill="black", width=5)
    return picture


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("picture", nargs="?", help="an image file; by default a drawing of a clock")
    parser.add_argument("--channels-last", action="store_true")
    arguments = parser.parse_args()

    picture = Image.open(arguments.picture).convert("RGB") if arguments.picture else drawn_clock()
    pixels = (np.asarray(ImageOps.fit(picture, (SIDE, SIDE))) / 255 - MEAN) / DEVIATION
    layout = torch.channels_last if arguments.channels_last else torch.contiguous_format
    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2).clone(memory_format=layout)
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(memory_format=layout)
    classify(model, {"pixel_values": batch}, arguments)


if __name__ == "__main__":
    main()
