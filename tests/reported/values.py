"""Exports that freeze a value of the example, or a decision made on one."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from . import Pair


def speed_of_one_skips_resampling():
    """A speed of 1 skips the resampling: https://github.com/ailia-ai/ailia-models/issues/1522"""

    def wrong(frames, speed):
        if speed != 1:  # The fault.
            frames = F.interpolate(frames, size=int(frames.shape[2] / speed) + 1, mode="nearest")
        return frames.tanh()

    def twin(frames, speed):
        old = torch.ones_like(frames[0, 0]).sum()
        new = torch.where(speed != 1, (old / speed).floor() + 1, old)
        return frames[:, :, (torch.arange(new.long()) * (old / new)).long()].tanh()

    frames = torch.randn(1, 4, 10)
    return Pair(wrong, twin, (frames, torch.tensor(1.0)), (frames, torch.tensor(0.8)), {})


def predicted_length_as_int():
    """int() fixes the total duration: https://github.com/idiap/coqui-ai-TTS/issues/315"""

    class Wrong(nn.Module):
        def __init__(self, embed):
            super().__init__()
            self.embed = embed

        def frames(self, total):
            return torch.arange(int(total))  # The fault.

        def forward(self, ids):
            hidden = self.embed(ids)
            durations = (hidden[..., 0].sigmoid() * 4).long() + 1
            ends = durations.cumsum(1)[:, None]
            frames = self.frames(ends.max())[:, None]
            alignment = (frames < ends) & (frames >= ends - durations[:, None])
            return alignment.float() @ hidden

    class Twin(Wrong):
        def frames(self, total):
            return torch.arange(total)

    embed = nn.Embedding(20, 4)
    args, witness = (torch.randint(20, (1, 8)),), (torch.randint(20, (1, 14)),)
    return Pair(Wrong(embed), Twin(embed), args, witness, {"dynamic_axes": {"ids": {1: "tokens"}}})


def crop_keeps_the_aspect_ratio():
    """int() fixes a mask's crop: https://github.com/facebookresearch/segment-anything/issues/56"""

    def restore(masks, image_size, to_bound):
        filled = (image_size * 16 / image_size.max() + 0.5).long().clamp(min=1)
        masks = masks[:, :, : to_bound(filled[0]), : to_bound(filled[1])]  # The fault.
        size = image_size.long()
        return F.interpolate(masks, size=(size[0], size[1]), mode="bilinear")

    def wrong(masks, image_size):
        return restore(masks, image_size, int)

    def twin(masks, image_size):
        return restore(masks, image_size, lambda bound: bound)

    masks = torch.randn(1, 1, 16, 16)
    args, witness = (masks, torch.tensor([20.0, 30.0])), (masks, torch.tensor([30.0, 20.0]))
    return Pair(wrong, twin, args, witness, {})


def split_sizes_as_list():
    """tolist() fixes the sizes of a split: https://github.com/pytorch/pytorch/issues/65682"""

    def wrong(x, sizes):
        return torch.stack([part.sum() for part in x.split(sizes.tolist())])  # The fault.

    def twin(x, sizes):
        ends = sizes.cumsum(0)[:, None]
        steps = torch.arange(x.shape[0])
        return (x * ((steps < ends) & (steps >= ends - sizes[:, None]))).sum(1)

    x = torch.tensor([3, 8, 1, 6, 2, 5])
    args, witness = (x, torch.tensor([2, 1, 3])), (x, torch.tensor([1, 4, 1]))
    return Pair(wrong, twin, args, witness, {"dynamic_axes": {"x": {0: "n"}, "sizes": {0: "k"}}})


def decoding_stops_where_the_example_did():
    """A loop's stop test is unrolled: https://github.com/mozilla/TTS/issues/101"""

    class Wrong(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.step = step

        def advance(self, state, attended):
            state = self.step(state).tanh()
            return state, attended + state[0, 0].sigmoid()

        def forward(self, state):
            attended, frames = state[0, 1].abs(), []
            for _ in range(8):
                state, attended = self.advance(state, attended)
                frames.append(state)
                if attended > 3:  # The fault.
                    break
            return torch.cat(frames)

    class Twin(Wrong):
        def forward(self, state):
            attended, frames, wanted = state[0, 1].abs(), [], [torch.tensor(True)]
            for _ in range(8):
                state, attended = self.advance(state, attended)
                frames.append(state)
                wanted.append(attended <= 3)
            return torch.cat(frames)[torch.stack(wanted[:-1])]

    step = nn.Linear(4, 4)
    return Pair(Wrong(step), Twin(step), (torch.randn(1, 4),), (torch.full((1, 4), 2.9),), {})


def dummy_image_has_no_detections():
    """The return for no detections is traced: https://github.com/pytorch/vision/issues/3291"""

    class Twin(nn.Module):
        def __init__(self, head):
            super().__init__()
            self.head = head

        def detect(self, image):
            cells = F.avg_pool2d(image, 4).flatten(2)[0].T
            return cells[cells.mean(1) > 0.8]

        def forward(self, image):
            found = self.detect(image)
            return found, self.head(found).sigmoid()

    class Wrong(Twin):
        def forward(self, image):
            found = self.detect(image)
            if found.numel() == 0:  # The fault.
                return found, found.new_zeros(0, 4)
            return found, self.head(found).sigmoid()

    head = nn.Linear(3, 4)
    image = torch.rand(1, 3, 16, 16)
    bright = image.clone()
    bright[:, :, 4:8, 4:12] = 0.95
    return Pair(Wrong(head), Twin(head), (image,), (bright,), {})


def statistics_from_numpy():
    """A NumPy result becomes a constant: https://github.com/pytorch/pytorch/pull/46961"""

    class Wrong(nn.Module):
        def __init__(self, conv):
            super().__init__()
            self.conv = conv

        def forward(self, x):
            peak = np.abs(x.detach().numpy()).max(axis=2, keepdims=True)  # The fault.
            return self.conv(x / (torch.from_numpy(peak) + 1))

    class Twin(Wrong):
        def forward(self, x):
            return self.conv(x / (x.abs().amax(2, keepdim=True) + 1))

    conv = nn.Conv1d(2, 3, 3)
    args, witness = (torch.randn(1, 2, 12),), (torch.randn(1, 2, 12),)
    return Pair(Wrong(conv), Twin(conv), args, witness, {})


def segment_count_rebuilt_as_tensor():
    """as_tensor([n]) fixes a count of segments: https://github.com/pytorch/pytorch/issues/73388"""

    def totals(values, segments, count):
        members = torch.arange(count)[:, None] == segments
        return members.float() @ values

    def wrong(values, segments):
        return totals(values, segments, torch.as_tensor([segments.max() + 1])[0])  # The fault.

    def twin(values, segments):
        return totals(values, segments, segments.max() + 1)

    values = torch.randn(6, 3)
    args = (values, torch.zeros(6, dtype=torch.long))
    return Pair(wrong, twin, args, (values, torch.tensor([0, 0, 1, 1, 2, 2])), {})
