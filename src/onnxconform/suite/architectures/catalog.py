"""The architectures. A row changes sizes, and turns on what the published checkpoints use.

Attention is whichever kind transformers chooses. The one option that is set for the sake of
exporting is `experts_implementation`; see `_EXPERTS`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from onnxconform.suite.architectures import examples
from onnxconform.suite.architectures.architecture import Architecture, Family, Task
from onnxconform.suite.architectures.examples import Input

Config = dict[str, Any]

WINDOW = 4
_WIDTH, _HEADS, _HEAD_SIZE, _INNER, _POSITIONS = 32, 4, 8, 48, 80

_TOKENS: Config = {
    "vocab_size": examples.VOCABULARY,
    "bos_token_id": examples.BOS,
    "pad_token_id": examples.PAD,
    "eos_token_id": examples.EOS,
}
# Most configs take these names, whatever they call the sizes themselves.
_LAYER: Config = {"hidden_size": _WIDTH, "num_attention_heads": _HEADS, "num_hidden_layers": 1}
_BLOCK = _LAYER | {"intermediate_size": _INNER}
_TEXT = _TOKENS | _LAYER
_BERT = _TOKENS | _BLOCK | {"max_position_embeddings": _POSITIONS}
_GPT = _TEXT | {"max_position_embeddings": _POSITIONS}
_LLAMA = _TOKENS | _BLOCK | {"num_key_value_heads": 2, "head_dim": _HEAD_SIZE}
_TWO_KINDS: Config = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
}
_ALTERNATING = _LLAMA | _TWO_KINDS | {"sliding_window": WINDOW}
_GEMMA = _ALTERNATING | {"query_pre_attn_scalar": 6}
# The default, `grouped_mm`, has operators that neither exporter translates.
_EXPERTS = _LLAMA | {"experts_implementation": "batched_mm", "num_experts_per_tok": 2}
_T5 = _TOKENS | {
    "d_model": _WIDTH,
    "d_kv": _HEAD_SIZE,
    "d_ff": _INNER,
    "num_heads": _HEADS,
    "num_layers": 1,
    "num_decoder_layers": 1,
    # So that the example has distances in exact buckets, in logarithmic ones and past the last.
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 9,
    "decoder_start_token_id": examples.PAD,
}
_TWO_STACKS = _TOKENS | {
    "d_model": _WIDTH,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": _HEADS,
    "decoder_attention_heads": _HEADS,
    "encoder_ffn_dim": _INNER,
    "decoder_ffn_dim": _INNER,
    "decoder_start_token_id": examples.EOS,
}
_BART = _TWO_STACKS | {"max_position_embeddings": _POSITIONS}
_LABELS: Config = {"num_labels": 13}
_PATCHES = _LABELS | {"image_size": examples.IMAGE_SIZE, "patch_size": examples.PATCH_SIZE}
_VIT = _BLOCK | _PATCHES
_STAGES = _LABELS | {"hidden_sizes": [8, 16], "depths": [1, 1]}
_WAV2VEC = (_TOKENS | _BLOCK) | {
    "conv_dim": [8, 12],
    "conv_kernel": [10, 3],
    "conv_stride": [5, 2],
    "num_conv_pos_embeddings": 6,
    "num_conv_pos_embedding_groups": 2,
}
_TOWERS: Config = {"text_config": _BERT, "vision_config": _VIT}


def _rows(
    family: Family, task: Task, inputs: tuple[Input, ...], configs: Mapping[str, Config]
) -> Iterator[Architecture]:
    return (Architecture(name, family, task, inputs, config) for name, config in configs.items())


_ENCODERS = {
    "albert": _BERT | {"embedding_size": 12, "num_hidden_layers": 2},
    "bert": _BERT,
    "deberta-v2": _BERT
    | {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
    },
    "distilbert": _GPT | {"hidden_dim": _INNER},
    "electra": _BERT | {"embedding_size": 12},
    "mpnet": _BERT,
    "roberta": _BERT,
    "roformer": _BERT,
}
_DECODERS = {
    "bloom": _TEXT,
    "cohere": _LLAMA,
    "falcon": _TEXT,
    "gemma": _LLAMA,
    "gpt2": _GPT,
    "gpt_neox": _TOKENS | _BLOCK,
    "gptj": _GPT | {"rotary_dim": 4},
    "llama": _LLAMA,
    "olmo2": _LLAMA,
    "opt": _GPT | {"ffn_dim": _INNER, "word_embed_proj_dim": 12},
    "phi": _LLAMA,
    "phi3": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}
_DECODERS_WITH_WINDOWS = {
    # The default cap is far above any score of a model this small.
    "gemma2": _GEMMA | {"final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA,
    "gpt_neo": _GPT
    | {
        "num_hidden_layers": 2,
        "attention_types": [[["global", "local"], 1]],
        "window_size": WINDOW,
    },
    "mistral": _LLAMA | {"sliding_window": WINDOW},
    "starcoder2": _LLAMA | {"sliding_window": WINDOW},
}
_ENCODERS_WITH_WINDOWS = {
    "modernbert": (_BERT | _TWO_KINDS)
    | {"local_attention": WINDOW, "cls_token_id": examples.BOS, "sep_token_id": examples.EOS},
}
_MIXTURES = {
    "deepseek_v3": _EXPERTS
    | {
        "num_key_value_heads": _HEADS,
        "head_dim": 4,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": _HEAD_SIZE,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 12,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
    },
    "gpt_oss": _EXPERTS | _ALTERNATING | {"num_local_experts": 5, "swiglu_limit": 1.5},
    "granitemoe": _EXPERTS | {"num_local_experts": 5},
    "mixtral": _EXPERTS | {"num_local_experts": 5},
    "qwen2_moe": _EXPERTS
    | {"num_experts": 5, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20},
    "qwen3_moe": _EXPERTS | {"num_experts": 5, "moe_intermediate_size": 12, "norm_topk_prob": True},
}
_ENCODER_DECODERS = {
    "bart": _BART,
    "m2m_100": _BART,
    "marian": _BART | {"decoder_vocab_size": examples.VOCABULARY},
    "mt5": _T5,
    "t5": _T5,
}
_CLASSIFIERS_OF_ONE_SIZE = {
    "beit": _VIT | {"use_relative_position_bias": True},
    # The second layer shifts its windows.
    "swin": _PATCHES
    | {"patch_size": 2, "window_size": 3, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 4]},
    "vit": _VIT,
}
_CLASSIFIERS_OF_ANY_SIZE = {
    "convnext": _STAGES | {"num_stages": 2},
    "dinov2": _LAYER | _PATCHES,
    "resnet": _STAGES | {"embedding_size": 6},
}
_SEGMENTERS = {
    "segformer": _STAGES
    | {
        "num_encoder_blocks": 2,
        "sr_ratios": [2, 1],
        "patch_sizes": [7, 3],
        "strides": [4, 2],
        "num_attention_heads": [1, 2],
        "mlp_ratios": [2, 2],
        "decoder_hidden_size": 12,
    },
}
_DETECTORS = {
    "yolos": _VIT | {"image_size": [24, 32], "num_detection_tokens": 5},
}
_SPECTROGRAM_CLASSIFIERS = {
    "audio-spectrogram-transformer": (_BLOCK | _LABELS)
    | {
        "num_mel_bins": examples.MEL_BINS,
        "max_length": examples.FRAMES,
        "patch_size": 4,
        "frequency_stride": 3,
        "time_stride": 3,
    },
}
# Only checkpoints with layer norms in their convolutions are meant to be given a mask.
_UNMASKED_RECOGNISERS = {"hubert": _WAV2VEC}
_MASKED_RECOGNISERS = {
    "wav2vec2": _WAV2VEC | {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
}
_TRANSCRIBERS = {
    "whisper": _TWO_STACKS
    | {
        "num_mel_bins": examples.MEL_BINS,
        "max_source_positions": examples.FRAMES // 2,
        "max_target_positions": _POSITIONS,
        "begin_suppress_tokens": None,
    },
}
_DUAL_ENCODERS = {"clip": _TOWERS | {"projection_dim": 12}, "siglip": _TOWERS}

CATALOG = (
    *_rows(Family.ENCODER, Task.MASKED_LM, examples.TEXT, _ENCODERS),
    *_rows(Family.DECODER, Task.CAUSAL_LM, examples.TEXT, _DECODERS),
    *_rows(Family.SLIDING_WINDOW, Task.CAUSAL_LM, examples.TEXT, _DECODERS_WITH_WINDOWS),
    *_rows(Family.SLIDING_WINDOW, Task.MASKED_LM, examples.TEXT, _ENCODERS_WITH_WINDOWS),
    *_rows(Family.EXPERTS, Task.CAUSAL_LM, examples.TEXT, _MIXTURES),
    *_rows(Family.ENCODER_DECODER, Task.SEQ2SEQ_LM, examples.TEXT_AND_TARGET, _ENCODER_DECODERS),
    *_rows(Family.VISION, Task.IMAGE_CLASSES, examples.IMAGE, _CLASSIFIERS_OF_ONE_SIZE),
    *_rows(Family.VISION, Task.IMAGE_CLASSES, examples.IMAGE_OF_ANY_SIZE, _CLASSIFIERS_OF_ANY_SIZE),
    *_rows(Family.VISION, Task.SEGMENTATION, examples.IMAGE_OF_ANY_SIZE, _SEGMENTERS),
    *_rows(Family.VISION, Task.DETECTION, examples.IMAGE_OF_ANY_SIZE, _DETECTORS),
    *_rows(Family.AUDIO, Task.AUDIO_CLASSES, examples.SPECTROGRAM, _SPECTROGRAM_CLASSIFIERS),
    *_rows(Family.AUDIO, Task.CTC, examples.WAVEFORM, _UNMASKED_RECOGNISERS),
    *_rows(Family.AUDIO, Task.CTC, examples.PADDED_WAVEFORM, _MASKED_RECOGNISERS),
    *_rows(Family.AUDIO, Task.TRANSCRIPTION, examples.SPEECH_AND_TARGET, _TRANSCRIBERS),
    *_rows(Family.MULTIMODAL, Task.FEATURES, examples.TEXTS_AND_IMAGES, _DUAL_ENCODERS),
)


def for_tasks(*tasks: Task) -> tuple[Architecture, ...]:
    return tuple(each for each in CATALOG if each.task in tasks)


GENERATORS = for_tasks(Task.CAUSAL_LM, Task.SEQ2SEQ_LM)
