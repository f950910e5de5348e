"""Exporters and a pass that log whether the shortcuts change a model."""

import copy
import hashlib
import os
import re
import tempfile
from pathlib import Path

import torch

import onnxconform as oc
from onnxconform.exporters.cache.dispatcher import as_first_export
from onnxconform.exporters.cache.warm import WarmPath
from onnxconform.pytorch.state.copies import private_copy


def comparable(model):
    """Stack traces number the code that torch generates, so even two cold exports differ there."""
    model = copy.deepcopy(model)
    for node in oc.graph.nodes(model):
        for entry in node.metadata_props:
            entry.value = re.sub(r"<eval_with_key>\.\d+", "", entry.value)
    return model


def log_digest(model):
    """A pass that changes nothing."""
    digest = hashlib.sha256(comparable(model).SerializeToString()).hexdigest()
    with Path(os.environ["BOTH_WAYS_LOG"]).open("a") as log:
        print(os.environ["PYTEST_CURRENT_TEST"], digest, sep="\t", file=log)
    return model


class Unshared(oc.DynamoExporter):
    """A subclass shares no capture."""

    name = "dynamo"


class BothWays(oc.DynamoExporter):
    """To be run with --cold, so that only this class enters the warm path."""

    def __call__(self, request):
        model, args, kwargs = private_copy((request.model, request.args, request.kwargs))
        scratch = Path(tempfile.mkdtemp(dir=request.scratch))
        twin = request.replace(model=model, args=args, kwargs=kwargs, scratch=scratch)
        with as_first_export(), torch.random.fork_rng(devices=[]):
            cold = super().__call__(request)
        try:
            with as_first_export(), WarmPath(dynamo_expected=True) as path:
                same = comparable(super().__call__(twin)) == comparable(cold)
            finding = "different" if not same else "identical" if path.used else "not warm"
        except Exception as error:
            finding = f"only the warm export raised {type(error).__name__}"
        with Path(os.environ["BOTH_WAYS_LOG"]).open("a") as log:
            print(finding, os.environ["PYTEST_CURRENT_TEST"], sep="\t", file=log)
        if request.do_constant_folding:
            raise oc.Unsupported("both exports are made, and there is no need to run them")
        return cold  # A folding case goes on to its second export.
