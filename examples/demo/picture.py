"""Draws the detections before and after NMS, side by side."""

from PIL import Image, ImageDraw, ImageEnhance, ImageFont
from torch import Tensor

from examples.demo.detections import PHOTO_FILE, Detections

ZOOM = 2  # lines and text are finer than the photograph's pixels
MARGIN, HEADER, FOOTER = 32, 88, 64
PAPER, INK, FAINT_INK = (22, 24, 29), (240, 240, 240), (165, 170, 180)
CLASS_COLOURS = [(255, 130, 220), (190, 160, 255), (70, 220, 255), (255, 225, 70), (130, 255, 110)]
NAMED_SCORE = 0.5


def before_and_after(detections: Detections, keep: Tensor) -> Image.Image:
    """`keep` indexes the detections that survived. The lower a box's score, the fainter its line."""
    with Image.open(PHOTO_FILE) as photo:
        enlarged = photo.resize((photo.width * ZOOM, photo.height * ZOOM), Image.Resampling.LANCZOS)
    backdrop = ImageEnhance.Brightness(enlarged).enhance(0.7)
    kept = keep.tolist()
    named = [index for index in kept if detections.scores[index] >= NAMED_SCORE]
    panels = {
        f"Before: {len(detections)} raw detections": _panel(backdrop, detections, list(range(len(detections))), []),
        f"After NMS: {len(kept)} kept": _panel(backdrop, detections, kept, named),
    }
    pitch = backdrop.width + MARGIN
    page = Image.new("RGB", (2 * pitch + MARGIN, HEADER + backdrop.height + FOOTER), PAPER)
    draw = ImageDraw.Draw(page)
    for column, (title, panel) in enumerate(panels.items()):
        page.paste(panel, (MARGIN + column * pitch, HEADER))
        draw.text((MARGIN + column * pitch, HEADER / 2), title, INK, ImageFont.load_default(44), anchor="lm")
    caption = (
        f"Boxes model-labelled by {detections.model}; fainter means a lower score, named from {NAMED_SCORE}.  "
        f"Photograph: {detections.photo_credit}."
    )
    draw.text((MARGIN, page.height - FOOTER / 2), caption, FAINT_INK, ImageFont.load_default(27), anchor="lm")
    return page


def _panel(backdrop: Image.Image, detections: Detections, shown: list[int], named: list[int]) -> Image.Image:
    panel = backdrop.copy()
    draw, font = ImageDraw.Draw(panel, "RGBA"), ImageFont.load_default(28)
    limits = detections.boxes.new_tensor(panel.size * 2) - 1
    boxes = (detections.boxes * ZOOM).clamp(min=0).minimum(limits).tolist()
    scores, labels = detections.scores.tolist(), detections.labels.tolist()
    colours = [CLASS_COLOURS[label % len(CLASS_COLOURS)] for label in labels]
    for index in sorted(shown, key=scores.__getitem__):
        opacity = round(40 + 215 * scores[index])
        draw.rectangle(boxes[index], outline=(*colours[index], opacity), width=5 if index in named else 2)
    for index in reversed(named):
        text, (x, y, _, _) = f"{detections.classes[labels[index]]} {scores[index]:.2f}", boxes[index]
        draw.rectangle((x, y, x + font.getlength(text) + 20, y + 40), fill=colours[index])
        draw.text((x + 10, y + 20), text, PAPER, font, anchor="lm")
    return panel
