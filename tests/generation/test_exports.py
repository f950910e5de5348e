"""`check_generation` and the caches of transformers. The slower tests are `tox -e generation`."""

import functools
import inspect

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from broken import scale_initializer
from decoders import ignore_the_mask
from lossy import to_int8

import onnxconform as oc
from onnxconform.cli import main
from onnxconform.generation.decoder import Caching, Decoder
from onnxconform.generation.prompts import Prompt
from onnxconform.graph.origins import module_path

generate = functools.partial(oc.check_generation, exporter="torchscript")
SMALL = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}


@pytest.fixture
def tiny():
    def build(kind="llama", **settings):
        settings = {**SMALL, "intermediate_size": 24, "initializer_range": 0.3, **settings}
        config = transformers.AutoConfig.for_model(kind, **settings)
        return transformers.AutoModelForCausalLM.from_config(config).eval()

    return build


@pytest.fixture
def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def prompt(length, rows=1):
    return torch.randint(3, 50, (rows, length))


def names(values):
    return [value.name for value in values]


def test_one_graph_with_optimums_names_decodes_as_generate_does(tiny, exporter):
    model, ids = tiny(), prompt(5)
    result = generate(model, ids, exporter=exporter)
    assert (result.verdict, result.notes) == ("pass", ())
    assert {0, *range(4, 20), 2047} <= set(result.coverage.sizes["past_sequence_length"])
    pasts = ["past_key_values.0.key", "past_key_values.0.value"]
    assert names(result.model.graph.input) == [
        "input_ids",
        "attention_mask",
        "position_ids",
        *pasts,
    ]
    assert names(result.model.graph.output) == ["logits", "present.0.key", "present.0.value"]

    session = onnxruntime.InferenceSession(result.model.SerializeToString())
    tokens, cache, new = ids.numpy(), [np.zeros((1, 2, 0, 8), np.float32)] * 2, ids.numpy()
    for _ in range(8):
        positions = np.arange(tokens.shape[1])[None, -new.shape[1] :]
        feeds = {
            "input_ids": new,
            "attention_mask": np.ones_like(tokens),
            "position_ids": positions,
        }
        logits, *cache = session.run(None, feeds | dict(zip(pasts, cache, strict=True)))
        new = logits[:, -1:].argmax(-1)
        tokens = np.concatenate([tokens, new], 1)
    greedy = model.generate(ids, max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert tokens.tolist() == greedy.tolist()


def dynamic_rope(tiny, limit=32):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    return tiny(max_position_embeddings=limit, rope_parameters=rope)


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.extended
def test_dynamic_rope_fails_at_the_step_that_crosses_its_limit(tiny, tmp_path, isolate):
    """Step 1 reads 28 tokens, so the 33rd is read in step 6."""
    result = generate(dynamic_rope(tiny), prompt(28), artifacts=tmp_path, isolate=isolate)
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "this was step 6 from " in result.message
    assert "in submodule model.rotary_emb (" in result.location
    assert main(["replay", str(result.bundle)]) == 1


def test_by_default_a_short_prompt_finds_it_too(tiny):
    result = generate(dynamic_rope(tiny), prompt(4))
    assert (result.verdict, result.blame) == ("mismatch", "exporter")
    assert "the input was generated (1 token on a cache of 32)" in result.message
    assert "modeling_rope_utils.py" in result.location
    sizes = {"sequence_length": (1, 16), "past_sequence_length": (0, 31)}
    assert generate(dynamic_rope(tiny), prompt(4), sizes=sizes, steps=2)


def test_a_limit_that_no_affordable_cache_reaches_is_probed_by_position(tiny):
    result = generate(dynamic_rope(tiny, 131072), prompt(4), steps=2, diagnose=False)
    assert "from position 131073" in result.message


def test_the_reference_starts_again_where_generate_does(tiny):
    """Phi-3 drops its cache as it passes to the long factors, which no graph can."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 8, **factors}
    settings = {"max_position_embeddings": 64, "pad_token_id": 0, "eos_token_id": None}
    settings |= {"original_max_position_embeddings": 8, "num_hidden_layers": 2}
    model = tiny("phi3", rope_parameters=rope, **settings)
    ids = prompt(4)
    result = oc.check_generation(model, ids, diagnose=False)
    assert result.verdict == "mismatch"
    assert "this was step 6 from " in result.message

    decoder = Decoder(model, Prompt.of(model, ids), Caching.ALWAYS)
    call, logits = decoder.first_call(decoder.openings[0]), []
    with torch.no_grad():
        for _ in range(8):
            returned = decoder.step(**call)
            call = decoder.greedy(call, returned)
            logits.append(returned["logits"][:, -1])
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    right = model.generate(ids, max_new_tokens=8, **options).logits
    torch.testing.assert_close(torch.cat(logits), torch.cat(right))


def test_without_probes_it_passes_and_names_the_untested_decision(tiny):
    result = generate(dynamic_rope(tiny), prompt(28), steps=5, probe=False)
    assert result.ok
    assert any("modeling_rope_utils.py" in decision for decision in result.coverage.untested)


def test_a_graph_that_ignores_the_mask_fails_on_the_padded_batch(tiny):
    result = generate(tiny(), prompt(6), passes=[ignore_the_mask])
    assert result.blame == "optimizer"
    assert "step 1 from a padded batch" in result.message


@pytest.mark.parametrize("hidden", [slice(2), slice(-2, None)], ids=["left", "right"])
@pytest.mark.extended
def test_the_callers_own_padding_on_either_side(tiny, exporter, hidden):
    ids = prompt(6, rows=3)
    mask = torch.ones_like(ids)
    mask[1, hidden] = 0
    result = generate(tiny(), ids, mask, exporter=exporter, steps=4, probe=False)
    assert (result.verdict, result.coverage.inputs) == ("pass", 4)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("mistral", {"sliding_window": 4, "num_key_value_heads": 1}), ("gpt2", {})],
)
@pytest.mark.extended
def test_other_decoders_from_one_token(tiny, kind, settings):
    assert generate(tiny(kind, **settings), prompt(1), steps=9).ok


def test_an_encoder_decoder_is_saved_as_the_files_that_people_run(t5, exporter, tmp_path):
    result = generate(t5, ids := prompt(7), exporter=exporter, steps=4)
    assert (result.verdict, result.notes) == ("pass", ()), str(result)
    cache = [f"past_key_values.0.{x}.{y}" for x in ("decoder", "encoder") for y in ("key", "value")]
    assert names(result.model.graph.input) == ["input_ids", "encoder_attention_mask", *cache]
    weights = "".join(names(result.model.graph.initializer))
    assert "encoder.block" not in weights
    assert "EncDecAttention.k" not in weights
    with pytest.raises(oc.UsageError, match=r"cannot save 3 graphs as .*; name a folder"):
        result.save(tmp_path / "t5.onnx")
    result.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    assert oc.verify_generation(tmp_path, t5, ids, probe=False)


def test_a_lone_decoder_is_saved_as_a_file_or_into_a_folder(tiny, tmp_path):
    result = generate(model := tiny(), ids := prompt(3), steps=2, probe=False)
    for path in (tmp_path / "llama-3.2", tmp_path / "mine.onnx"):
        result.save(path)
        assert oc.verify_generation(path, model, ids, steps=2, probe=False)
    assert (tmp_path / "llama-3.2" / "model.onnx").is_file()


def test_a_fault_in_the_encoder_is_located_there(t5):
    result = generate(t5, prompt(7), passes=[lambda model: scale_initializer(model, (16, 24), 2)])
    assert "in submodule encoder.block.0.layer.1.DenseReluDense.wi " in result.location
    assert result.message.endswith("the file was encoder_model.onnx")


def test_speech_goes_in_the_place_of_the_prompt():
    halves = ("encoder", "decoder")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
    config = transformers.WhisperConfig(
        **{f"{half}_{name}": size for half in halves for name, size in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
        vocab_size=50,
        decoder_start_token_id=2,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    assert generate(model, torch.randn(1, 8, 20), steps=4).ok


def test_bfloat16_as_it_is_loaded_is_checked_in_float32_and_left_alone(tiny):
    model = tiny().bfloat16()
    result = generate(model, prompt(5), steps=3)
    assert result.ok
    assert "a float32 copy of the model was checked" in result.notes[0]
    assert model.dtype == torch.bfloat16


@pytest.mark.extended
def test_a_quantized_decoder_is_gated_on_its_logits(tiny):
    def gated(**limits):
        return generate(tiny(), prompt(5), passes=[to_int8], accept=oc.Accuracy(**limits))

    result = gated(cosine=0.98)
    assert result.ok
    assert 0.98 < result.metrics["logits"].cosine < 1
    result = gated(sqnr_db=80)
    assert (result.blame, result.message.partition(":")[0]) == ("optimizer", 'out["logits"]')
    assert " adds the most error" in result.location


def test_through_the_fixture(project):
    project.makepyfile(
        test_mine=f"""
        import torch, transformers

        def test_it(conform):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**{SMALL}))
            assert conform.generation(model, torch.tensor([[4, 5]]), steps=3).coverage.inputs > 10
        """
    )
    project.runpytest_inprocess("--onnx-exporter=torchscript").assert_outcomes(passed=1)


def test_bad_input(tiny):
    model, ids = tiny(), prompt(4)
    mistakes = {
        "takes a model of transformers, not a Linear": (torch.nn.Linear(1, 1), ids),
        "LlamaModel has no language-model head": (model.model, ids),
        "keeps other state than keys and values": (tiny("mamba"), ids),
        "pass its input_ids and attention_mask": (model, {"input_ids": ids}),
        r"of the shape \(batch, length\)": (model, ids[0]),
        r"attention_mask has the shape \(1, 3\)": (model, ids, torch.ones(1, 3)),
        "hides a whole row": (model, ids, torch.zeros(1, 4)),
        "the model itself raises on the prompt": (model, ids + 50),
        "the model itself raises on step 6": (tiny("gpt2", n_positions=8), ids),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(oc.UsageError, match=message):
            generate(*arguments)
    with pytest.raises(oc.UsageError, match="check_generation takes no dynamic_axes"):
        generate(model, ids, dynamic_axes={})


def cache_parameter(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@pytest.mark.extended
def test_a_cache_is_a_plain_argument_and_result_of_check(tiny, exporter):
    model = tiny()
    name = cache_parameter(model)
    with torch.no_grad():
        cache = model(prompt(5, rows=2))[name]
    axes = {f"{name}_layers_0_{part}": {2: "past"} for part in ("keys", "values")}

    def greedy(inputs, out):
        return {"input_ids": out.logits.argmax(-1), name: out[name]}

    options = {"dynamic_axes": axes, "steps": 4, "feedback": greedy, "exporter": exporter}
    result = oc.check(model, prompt(1, rows=2), {name: cache}, **options)
    assert (result.verdict, result.notes) == ("pass", ()), str(result)
    assert f'out["{name}"].layers[0].values' in result.metrics
    assert cache.get_seq_length() == 5


@pytest.mark.extended
def test_a_model_as_it_is_called_returns_its_cache(tiny, t5, exporter):
    assert len(oc.run_model_test(tiny(), prompt(4), exporter=exporter).outputs) == 3
    empty = {cache_parameter(tiny()): transformers.DynamicCache()}
    assert len(oc.run_model_test(tiny(), prompt(4), empty, exporter=exporter).outputs) == 3
    sliding = tiny("mistral", sliding_window=3, num_key_value_heads=1)
    assert oc.check(sliding, prompt(4), exporter=exporter).ok


@pytest.mark.extended
def test_an_encoder_decoders_cache_and_a_static_one(tiny, t5):
    check = functools.partial(oc.check, exporter="torchscript", probe=False)
    kwargs = {"input_ids": prompt(4), "decoder_input_ids": prompt(2)}
    with torch.no_grad():
        kwargs[cache_parameter(t5)] = t5(**kwargs)[cache_parameter(t5)]
    result = check(t5, (), kwargs)
    assert result.ok, str(result)
    assert result.metrics["present.0.encoder.key"].max_abs == 0

    model = tiny()
    static = {cache_parameter(model): transformers.StaticCache(model.config, max_cache_len=9)}
    with torch.no_grad():
        model(prompt(3), **static)
    result = check(model, prompt(1), static, exporter="dynamo")
    assert result.ok, str(result)


@pytest.mark.extended
def test_a_file_with_optimums_names_is_verified_against_the_model_as_it_is(tiny):
    model, ids = tiny(), prompt(2)
    file = generate(model, ids, steps=1).model
    with torch.no_grad():
        kwargs = {cache_parameter(model): model(prompt(5))[cache_parameter(model)]}
    kwargs |= {"attention_mask": torch.ones(1, 7).long(), "position_ids": torch.tensor([[5, 6]])}
    result = oc.verify(file, model, ids, kwargs, probe=False)
    assert (result.verdict, result.notes) == ("pass", ()), str(result)


@pytest.mark.extended
def test_an_isolated_model_still_returns_its_hidden_states(tiny):
    options = {"exporter": "torchscript", "probe": False, "isolate": True}
    result = oc.check(
        tiny("gptj", rotary_dim=4), prompt(3), {"output_hidden_states": True}, **options
    )
    assert 'out["hidden_states"][1]' in result.metrics


PRETRAINED = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM"),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM"),
    "flan_t5": ("google/flan-t5-small", "AutoModelForSeq2SeqLM"),
}


@pytest.mark.extended
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained(name, exporter):
    repository, kind = PRETRAINED[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokens = tokenizer(
        "The export was wrong, and nobody had said a word about", return_tensors="pt"
    )
    model = getattr(transformers, kind).from_pretrained(repository)
    result = oc.check_generation(model, **tokens, exporter=exporter)
    print(result)
    assert result.ok
    assert result.coverage.dropped == 0


@pytest.mark.extended
def test_nodes_and_weights_have_the_models_own_names(tiny, exporter):
    result = generate(tiny(), prompt(4), steps=2, exporter=exporter, do_constant_folding=False)
    assert result.ok, str(result)
    graph = result.model.graph
    assert {"lm_head.weight", "model.layers.0.mlp.up_proj.weight"} <= set(names(graph.initializer))
    if exporter == "torchscript":
        assert {"/lm_head/MatMul", "/model/layers.0/mlp/up_proj/MatMul"} <= set(names(graph.node))
    else:
        assert {"lm_head", "model.layers.0.mlp.up_proj"} <= set(map(module_path, graph.node))


@pytest.mark.extended
def test_a_model_output_and_its_cache_name_the_outputs(tiny, exporter):
    model, ids = tiny(), prompt(4)
    result = oc.check(model, ids, exporter=exporter, probe=False)
    assert names(result.model.graph.output) == ["logits", "present.0.key", "present.0.value"]
    assert oc.verify(result.model, model, ids, probe=False).ok
