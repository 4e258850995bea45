"""Small, unmodified Hugging Face models under three layouts. Shared by CI and the sweep in tools/."""

import copy
import re

import torch
import transformers as hf
from torch.distributed.tensor import DTensor, Replicate, Shard

import spmd_compiler as spmd
from spmd_compiler.compiler import watching
from spmd_compiler.cost.timeline import report_on
from tests.compare import full, spread

BATCH, LENGTH, VOCABULARY = 4, 8, 67
TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
LAYERS = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
DECODER = TOKENS | LAYERS | dict(num_key_value_heads=2, max_position_embeddings=32, use_cache=False)
HEADS = dict(head_dim=8)
EXPERTS = dict(num_experts_per_tok=2)
SEQUENCE_TO_SEQUENCE = TOKENS | dict(d_model=32, decoder_start_token_id=1, use_cache=False)
BART = SEQUENCE_TO_SEQUENCE | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}
T5 = SEQUENCE_TO_SEQUENCE | dict(d_kv=8, d_ff=48, num_layers=1, num_decoder_layers=1, num_heads=4)
IMAGES = dict(image_size=16, patch_size=4, num_labels=5)
WAVES = LAYERS | dict(conv_dim=(8, 8), conv_stride=(2, 2), conv_kernel=(4, 2), num_conv_pos_embedding_groups=2)
WAVES |= dict(num_conv_pos_embeddings=4, mask_time_prob=0.0, num_labels=5, classifier_proj_size=8)


def text():
    mask = torch.arange(LENGTH) < torch.tensor([8, 5, 7, 3])[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images():
    return {"pixel_values": torch.randn(BATCH, 3, 16, 16), "labels": torch.randint(5, (BATCH,))}


def waves():
    return {"input_values": torch.randn(BATCH, 40), "labels": torch.randint(5, (BATCH,))}


def spectrograms():
    return {"input_features": torch.randn(BATCH, 8, 16), "labels": text()["labels"]}


FAMILIES = {
    (hf.AutoModelForCausalLM, text): {
        **dict.fromkeys(["llama", "mistral", "qwen2", "phi", "phi3", "olmo2", "granite", "cohere"], DECODER),
        **dict.fromkeys(["stablelm", "starcoder2", "gpt_neox"], DECODER),
        **dict.fromkeys(["qwen3", "gemma", "gemma2"], DECODER | HEADS),
        "gpt2": TOKENS | dict(n_embd=32, n_layer=1, n_head=4, n_positions=16, use_cache=False),
        "gptj": TOKENS | dict(n_embd=32, n_layer=1, n_head=4, n_positions=16, rotary_dim=4, use_cache=False),
        "opt": DECODER | dict(ffn_dim=48, word_embed_proj_dim=32),
        "bloom": TOKENS | dict(hidden_size=32, n_layer=1, n_head=4, use_cache=False),
        "falcon": TOKENS | dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=4, use_cache=False),
        "mixtral": DECODER | EXPERTS | dict(num_local_experts=4),
        "qwen3_moe": DECODER | EXPERTS | HEADS | dict(num_experts=4, moe_intermediate_size=16),
        "mamba": TOKENS | dict(hidden_size=16, state_size=4, num_hidden_layers=1, use_cache=False),
    },
    (hf.AutoModelForMaskedLM, text): {
        **dict.fromkeys(["bert", "roberta", "electra", "albert", "deberta-v2"], TOKENS | LAYERS),
        "distilbert": TOKENS | dict(dim=32, hidden_dim=48, n_layers=1, n_heads=4),
    },
    (hf.AutoModelForSeq2SeqLM, text): {"t5": T5, "mt5": T5, "bart": BART, "pegasus": BART},
    (hf.AutoModelForImageClassification, images): {
        **dict.fromkeys(["vit", "dinov2"], LAYERS | IMAGES),
        "swin": IMAGES | dict(patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
        "resnet": dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=5),
        "convnext": dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], num_labels=5),
    },
    (hf.AutoModelForAudioClassification, waves): {"wav2vec2": WAVES, "hubert": WAVES},
    (hf.AutoModelForSpeechSeq2Seq, spectrograms): {
        "whisper": BART | dict(num_mel_bins=8, max_source_positions=8, max_target_positions=16)
    },
}
MODELS = {name: (auto, inputs, sizes) for (auto, inputs), family in FAMILIES.items() for name, sizes in family.items()}
LAYOUTS = ("data parallel", "fully sharded", "tensor parallel")

_SECOND_OF_A_PAIR = re.compile(
    r"(o_proj|out_proj|down_proj|c_proj|fc2|fc_out|lin2|out_lin|\.o|\.wo|dense|4h_to_h|pwconv2)$"
)


def build(name):
    auto, inputs, sizes = MODELS[name]
    config = hf.AutoConfig.for_model(name, **sizes)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    torch.manual_seed(0)
    model = auto.from_config(config).train()
    with torch.no_grad():  # so that biases and scales differ by position, and a misplaced shard shows
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model, inputs()


def tensor_parallel(model):
    """Megatron's pairs of column and row cuts, with tables, experts and convolutions cut along dim 0."""
    rules = {}
    for name, parameter in model.named_parameters():
        owner = name.removesuffix(".weight")
        if parameter.ndim > 1 and len(parameter) > 1:
            transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), hf.pytorch_utils.Conv1D)
            rules[name] = Shard(int(parameter.ndim == 2 and bool(_SECOND_OF_A_PAIR.search(owner)) != transposed))
    return rules


def check_model(mesh, name, layout, backend="spmd_eager"):
    """Compares the loss and every gradient with one device. Returns the ops that were gathered for lack of a rule."""
    reference, inputs = build(name)
    rules = {"data parallel": {}, "fully sharded": {"*": Shard(0)}, "tensor parallel": tensor_parallel(reference)}[
        layout
    ]
    model = spmd.distribute(copy.deepcopy(reference), mesh, rules)
    placed = {
        key: spread(x, mesh, Replicate() if layout == "tensor parallel" else Shard(0)) for key, x in inputs.items()
    }
    expected = reference(**inputs).loss
    expected.backward()
    with watching() as graphs:
        loss = torch.compile(model, backend=backend)(**placed).loss
        loss.backward()
    torch.testing.assert_close(full(loss), expected.detach(), rtol=1e-4, atol=1e-4)
    for (key, parameter), original in zip(model.named_parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(
            full(parameter.grad), original.grad, rtol=1e-3, atol=1e-4, msg=lambda text, key=key: f"{key}: {text}"
        )
        assert not isinstance(parameter.grad, DTensor) or parameter.grad.placements == parameter.placements, key
    return sorted({op for graph in graphs for op, _ in report_on(graph.program, "").fallbacks})
