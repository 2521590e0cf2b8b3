"""Causal language models of `transformers`, with random weights. `ci/frameworks` runs this."""

import numpy as np
import pytest

import relayq
from tests import nets

torch = pytest.importorskip("torch", reason="needs ci/frameworks")
transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 600, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2, "initializer_range": 0.1}


def loaded(kind, dtype="float32", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=0, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def db_in_a_session(built, model):
    """A session that had to copy its cache would warn."""
    ids = np.random.default_rng(0).integers(0, 600, (3, 12))
    session = built.session(dict(zip(built.output_names[1:], list(built.inputs)[1:], strict=True)))
    found = np.concatenate([session.run({"input_ids": x})[0] for x in np.split(ids, [7, 8, 11], 1)], 1)
    return nets.sqnr(model.float()(torch.tensor(ids)).logits.detach().numpy(), found)


@pytest.mark.parametrize(("kind", "options"), [("gpt2", {}), ("mistral", {**GATED, "sliding_window": 4})])
def test_it_computes_what_pytorch_does(kind, options):
    model = loaded(kind, **options)
    assert db_in_a_session(relayq.build(relayq.from_torch(model)[0]), model) > 90


def test_it_is_quantized_as_it_was_loaded():
    model = loaded("llama", "bfloat16", tie_word_embeddings=True, **GATED)
    texts = [{"input_ids": ids} for ids in np.random.default_rng(1).integers(0, 600, (4, 32))]
    built = relayq.build(qmod := relayq.quantize(*relayq.from_torch(model), texts))
    assert model.dtype == torch.bfloat16
    assert {"lm_head", "model.layers.1.mlp.up_proj"} <= set(nets.layer_dtypes(qmod))
    assert {"grouped_dense", "attention"} <= {step.op for step in built._whole.program.steps}
    assert db_in_a_session(built, model) > 30


def test_other_modules_need_an_example():
    with pytest.raises(TypeError, match="example_inputs"):
        relayq.from_torch(torch.nn.Linear(2, 2))
    with pytest.raises(relayq.QuantizationError, match="doesn't keep keys and values"):
        relayq.from_torch(loaded("mamba"))
