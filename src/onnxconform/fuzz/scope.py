"""The globals of a program. Dynamo's strict capture looks them up in the module that they name."""

import torch
import torch.nn.functional as F

GLOBALS = {"__name__": __name__, "torch": torch, "F": F}
