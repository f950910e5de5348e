"""`verify_generation`, on tiny folders that optimum and onnxruntime-genai have written."""

import functools
import json
import shutil
from pathlib import Path

import onnx
import pytest
import torch
import transformers
from broken import segfault
from decoders import ignore_the_mask, with_a_wrong_weight
from lossy import to_float16, to_int8

import onnxconform as oc
from onnxconform.cli import main

FOLDERS = Path(__file__).with_name("folders")
IDS = torch.tensor([[5, 9, 14, 3, 27]])
ENCODER, MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
FIRST, WITH_PAST = "decoder_model.onnx", "decoder_with_past_model.onnx"


@functools.cache
def model_of(kind):
    config = transformers.AutoConfig.from_pretrained(FOLDERS / kind)
    return getattr(transformers, config.architectures[0]).from_pretrained(FOLDERS / kind)


def verify(kind, path=None, *prompt, **options):
    prompt = prompt or [torch.randn(1, 80, 3000) if kind == "whisper" else IDS]
    options = {"steps": 4} | options
    return oc.verify_generation(path or FOLDERS / kind, model_of(kind), *prompt, **options)


@pytest.fixture
def copied(tmp_path):
    def copy(kind, *left_out):
        ignore = shutil.ignore_patterns(*left_out)
        return shutil.copytree(FOLDERS / kind, tmp_path / kind, ignore=ignore)

    return copy


@pytest.mark.parametrize("kind", ["t5", "gpt2", "llama"])
def test_each_layout_passes_with_its_probes(kind):
    result = verify(kind, steps=16)
    assert result.ok, str(result)
    assert [note for note in result.notes if "ONNX does not define" not in note] == []
    assert result.coverage.dropped == 0
    assert result.coverage.sizes["batch_size"][:3] == (1, 2, 3)
    assert max(each[-1] for each in result.coverage.sizes.values()) >= 63


def test_speech_with_a_prompt_for_the_decoder():
    """As in generate(), the start token goes in front."""
    result = verify("whisper", decoder_input_ids=torch.tensor([[7, 8]]), probe=False)
    assert result.ok, str(result)
    assert result.coverage.sizes["past_decoder_sequence_length"] == (0, 3, 4, 5)


@pytest.mark.parametrize(
    ("kind", "file", "step"),
    [
        ("t5", ENCODER, None),
        ("t5", MERGED, 1),
        ("t5", FIRST, 1),
        ("t5", WITH_PAST, 2),
        ("gpt2", "model.onnx", 1),
        ("llama", "model.onnx", 1),
    ],
)
def test_a_failure_names_its_file_and_step(tmp_path, kind, file, step):
    folder = with_a_wrong_weight(FOLDERS / kind, tmp_path / kind, file)
    result = verify(kind, folder, probe=False, steps=2, artifacts=tmp_path / "bundles")
    assert result.verdict == "mismatch"
    assert result.message.endswith(f"\nthe file was {file}")
    assert step is None or f"this was step {step} from " in result.message
    assert "in submodule " in result.location
    assert main(["replay", str(result.bundle)]) == 1


def test_the_cached_branch_of_a_merged_decoder_is_run(copied):
    model = onnx.load(path := copied("t5") / MERGED)
    [branch] = (each.g for each in model.graph.node[-1].attribute if each.name == "then_branch")
    next(node for node in branch.node if node.op_type == "Relu").op_type = "Abs"
    onnx.save(model, path)
    result = verify("t5", path, diagnose=False)
    assert "this was step 2 from " in result.message
    assert result.message.endswith(MERGED)


def test_a_merged_decoders_cache_of_the_encoder_is_judged_by_the_next_step(copied):
    model = onnx.load(path := copied("t5") / MERGED)
    outputs = model.graph.node[-1].output
    position = list(outputs).index(name := "present.0.encoder.value")
    outputs[position] = "right"
    model.graph.node.append(onnx.helper.make_node("Neg", ["right"], [name]))
    onnx.save(model, path)
    assert "this was step 2 from " in verify("t5", path, diagnose=False).message


@pytest.mark.parametrize(
    ("kind", "hidden"), [("gpt2", slice(2)), ("t5", slice(3, None)), ("llama", slice(3, None))]
)
def test_the_callers_padding_on_the_side_that_the_graph_expects(kind, hidden):
    mask = torch.ones(2, 5)
    mask[1, hidden] = 0
    assert verify(kind, None, IDS.repeat(2, 1), mask, probe=False)


def test_a_graph_that_only_counts_the_mask_is_wrong_on_left_padding():
    mask = torch.tensor([[0, 0, 1, 1, 1]])
    assert verify("llama", None, IDS, mask, diagnose=False).verdict == "mismatch"


def test_a_decoder_without_a_cache_reads_the_whole_sequence(copied):
    result = verify("gpt2", copied("gpt2", WITH_PAST) / FIRST, probe=False)
    assert result.ok, str(result)
    assert result.coverage.sizes["sequence_length"] == (5, 6, 7, 8)


def test_the_variants_of_transformers_js(tmp_path):
    (folder := tmp_path / "onnx").mkdir()
    shutil.copy(FOLDERS / "t5" / ENCODER, folder)
    broken = with_a_wrong_weight(FOLDERS / "t5", tmp_path / "broken", MERGED)
    shutil.copy(broken / MERGED, wrong := folder / "decoder_model_merged_q4.onnx")
    quick = functools.partial(verify, "t5", probe=False, diagnose=False, steps=2)
    assert quick(tmp_path).message.endswith(wrong.name)

    shutil.copy(FOLDERS / "t5" / MERGED, right := folder / "decoder_model_merged_fp16.onnx")
    with pytest.raises(oc.UsageError, match=r"several variants \(fp16, q4\); name a decoder's"):
        quick(tmp_path)
    assert quick(right)
    right.rename(folder / MERGED)
    result = quick(tmp_path)
    assert (result.verdict, result.notes) == ("pass", (f"not checked: {wrong.name}",))
    assert not quick(wrong)


def test_genai_names_its_file_and_its_values(copied):
    folder = copied("llama")
    model = onnx.load(folder / "model.onnx")
    renamed = {"input_ids": "tokens", "past_key_values.0.key": "k_0", "present.0.value": "v_0"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = renamed.get(value.name, value.name)
    for names in (each for node in model.graph.node for each in (node.input, node.output)):
        names[:] = [renamed.get(name, name) for name in names]
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT32
    onnx.save(model, folder / "llama.onnx")
    config = json.loads((folder / "genai_config.json").read_text())
    decoder = config["model"]["decoder"]
    decoder["filename"] = "llama.onnx"
    decoder["inputs"] |= {"input_ids": "tokens", "past_key_names": "k_%d"}
    decoder["outputs"]["present_value_names"] = "v_%d"
    (folder / "genai_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    result = verify("llama", folder)
    assert result.ok, str(result)
    assert result.model.graph.input[0].name == "tokens"


def test_under_accept_each_file_is_also_fed_by_the_earlier_ones(tmp_path):
    gated = functools.partial(verify, "t5", accept=oc.Accuracy(sqnr_db=60), probe=False)
    folder = with_a_wrong_weight(FOLDERS / "t5", tmp_path / "t5", ENCODER)
    result = gated(folder / WITH_PAST)
    assert result.verdict == "mismatch"
    assert f"the file was {ENCODER}: {FIRST} passes on eager's values, but" in result.message

    lenient = gated(folder / WITH_PAST, accept=oc.Accuracy(sqnr_db=5))
    assert lenient.ok
    assert lenient.metrics["logits"].sqnr_db < 60 < gated().metrics["logits"].sqnr_db


@pytest.mark.parametrize(
    "lenient",
    [{"accept": oc.Accuracy(sqnr_db=60)}, {"postprocess": lambda _, out: out["logits"]}],
    ids=["accept", "postprocess"],
)
def test_an_encoder_that_ignores_its_mask_fails_though_only_the_logits_count(copied, lenient):
    folder = copied("t5")
    onnx.save(ignore_the_mask(onnx.load(folder / ENCODER)), folder / ENCODER)
    result = verify("t5", folder / MERGED, probe=False, **lenient)
    assert "a padded batch" in result.message
    assert f"the file was {ENCODER}: " in result.message


@pytest.mark.parametrize("lossy", [to_int8, to_float16])
def test_lossy_files_need_accept(lossy, tmp_path):
    accept = oc.Accuracy(cosine=0.98)
    result = verify("t5", FOLDERS / "t5" / FIRST, passes=[lossy], accept=accept, probe=False)
    assert result.ok, str(result)
    result.save(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == [FIRST, WITH_PAST, ENCODER]
    again = verify("t5", tmp_path, accept=accept)
    assert again.ok, str(again)
    assert again.metrics["logits"].sqnr_db < 80
    assert verify("t5", tmp_path, diagnose=False).verdict == "mismatch"


def test_postprocess_gates_on_the_tokens_of_the_whole_chain(tmp_path):
    def tokens(inputs, out):
        return out["logits"].argmax(-1)

    slight = with_a_wrong_weight(FOLDERS / "t5", tmp_path / "slight", ENCODER, 1.01)
    assert not verify("t5", slight / MERGED, probe=False, diagnose=False)
    assert verify("t5", slight / MERGED, probe=False, postprocess=tokens)
    assert verify("llama", postprocess=tokens)
    gross = with_a_wrong_weight(FOLDERS / "t5", tmp_path / "gross", ENCODER, -30)
    result = verify(
        "t5", gross / MERGED, postprocess=lambda _, out: out["logits"].argsort(-1)[..., -3:]
    )
    assert f"the file was {ENCODER}: " in result.message


@pytest.mark.parametrize("file", [FIRST, WITH_PAST, MERGED])
def test_a_graph_has_to_give_the_cache_that_the_next_step_takes(copied, file):
    model = onnx.load(path := copied("gpt2") / file)
    model.graph.output.pop()
    onnx.save(model, path)
    with pytest.raises(oc.UsageError, match=f"{file} does not give present.0.value, which the"):
        verify("gpt2", path, probe=False, steps=2)


def test_through_the_fixture(project):
    project.makepyfile(
        test_mine=f"""
        import torch, transformers

        def test_it(conform):
            folder = {str(FOLDERS / "llama")!r}
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            conform.verify_generation(folder, model, torch.tensor([[4, 5]]), steps=2, isolate=False)
        """
    )
    project.runpytest_inprocess().assert_outcomes(passed=1)


def test_sizes_bound_the_probes_and_both_ends_are_tried():
    sizes = {"batch_size": [1], "sequence_length": (1, 9), "past_sequence_length": (0, 21)}
    tried = verify("gpt2", FOLDERS / "gpt2" / "model.onnx", sizes=sizes).coverage.sizes
    assert [(tried[name][0], tried[name][-1]) for name in sizes] == [(1, 1), (1, 9), (0, 21)]


def test_a_probe_function_draws_prompts():
    def draw(rng):
        return torch.from_numpy(rng.integers(50, size=(1, 11)))

    sizes = verify("gpt2", FOLDERS / "gpt2" / FIRST, probe=draw).coverage.sizes
    assert (sizes["sequence_length"][-1], sizes["past_sequence_length"][-1]) == (11, 10)


def test_a_crash_names_the_file():
    result = verify("llama", backend=segfault, isolate=True)
    assert result.verdict == "crash"
    assert "(model.onnx)" in result.message


def test_the_command_takes_a_folder_or_one_file_of_it(tmp_path, capsys):
    (builder := tmp_path / "models.py").write_text(f"""
import torch, transformers

def build():
    model = transformers.AutoModelForCausalLM.from_pretrained({str(FOLDERS / "gpt2")!r})
    return model, (), {{"input_ids": torch.tensor([[4, 5]])}}
""")
    folder = with_a_wrong_weight(FOLDERS / "gpt2", tmp_path / "gpt2", WITH_PAST)
    flags = [f"{builder}:build", "--no-probe", "--no-diagnose", "--no-isolation"]
    assert main(["verify", str(folder), *flags]) == 1
    assert f"the file was {WITH_PAST}" in capsys.readouterr().out
    assert main(["verify", str(folder / MERGED), "--steps=3", *flags]) == 0
    assert "6 inputs compared" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "left_out", "message"),
    [
        ("t5", [ENCODER], "lacks encoder_model.onnx, which an encoder-decoder model needs"),
        ("t5", ["decoder*"], "lacks a decoder: decoder_model.onnx or decoder_model_merged.onnx"),
        ("t5", [FIRST, MERGED], "lacks decoder_model.onnx, which reads the prompt"),
        ("gpt2", ["*.onnx"], "has no model.onnx, decoder_model.onnx, "),
        ("llama", ["*.onnx"], "lacks model.onnx, which its genai_config.json names"),
        ("llama", ["*.data"], "model.onnx.data, which is missing"),
    ],
)
def test_a_folder_that_lacks_something(copied, kind, left_out, message):
    with pytest.raises(oc.UsageError, match=message):
        verify(kind, copied(kind, *left_out))


def test_other_bad_input(copied, tmp_path):
    (cut := copied("llama")).joinpath("genai_config.json").write_text('{"model": {')
    shutil.copy(FOLDERS / "t5" / ENCODER, tmp_path / "bert.onnx")
    shutil.copy(FOLDERS / "t5" / FIRST, tmp_path / "t5.onnx")
    mistakes = {
        "does not exist": ("gpt2", tmp_path / "none"),
        "must name a folder or an ONNX file, not a bytes": ("gpt2", b"onnx"),
        "has encoder_model.onnx, but the model has no encoder": ("gpt2", FOLDERS / "t5"),
        "cannot read .*genai_config.json": ("llama", cut),
        "bert.onnx is no decoder": ("gpt2", tmp_path / "bert.onnx"),
        "t5.onnx takes encoder_attention_mask, .* GPT2LMHeadModel": ("gpt2", tmp_path / "t5.onnx"),
        "give both the same shape": ("llama", FOLDERS / "gpt2" / "model.onnx"),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(oc.UsageError, match=message):
            verify(*arguments)
    for message, options in {
        "verify_generation takes no feedback": {"feedback": print},
        "exporter is an option for exporting": {"exporter": "dynamo"},
        "has no encoder, so its prompt is input_ids": {"decoder_input_ids": IDS},
        "sizes: unknown axis 'lenght'": {"sizes": {"lenght": 3}},
    }.items():
        with pytest.raises(oc.UsageError, match=message):
            verify("gpt2", **options)
