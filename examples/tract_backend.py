"""tract as a backend: `onnxconform run --backend examples/tract_backend.py:load`."""

import tract

import onnxconform as oc


def load(request: oc.BackendRequest):
    model = tract.onnx().load(str(request.path))
    names = [model.input_name(position) for position in range(model.input_count())]
    runnable = model.into_model().into_runnable()

    def run(feeds):
        return [output.to_numpy() for output in runnable.run([feeds[name] for name in names])]

    return run


load.obeys_optimize = False
