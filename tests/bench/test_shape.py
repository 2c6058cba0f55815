import huggingface_hub
import pytest

from redshard_server.bench.errors import BenchError
from redshard_server.bench.shape import Context, Shape, read_shape


def test_llama_8b_reads_its_parameters_less_the_embedding_and_norms(checkpoint):
    shape = read_shape(checkpoint(), None)
    assert shape.weight_bytes == 2 * (8_030_261_248 - 128256 * 4096 - 65 * 4096)
    assert shape.step_bytes([Context(65536)]) == shape.weight_bytes + 8 * 2**30
    assert read_shape(checkpoint(), "float32").weight_bytes == 2 * shape.weight_bytes


def test_a_gemma_config_need_only_say_how_it_differs(checkpoint):
    text = {
        "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
        "sliding_window": 1024,
    }  # fmt: skip
    shape = read_shape(checkpoint(model_type="gemma3", text_config=text), None)
    assert shape.weight_bytes == 2 * (3_880_263_168 - 137 * 2560 - 68 * 256)
    assert shape.step_bytes([Context(4096)]) == shape.weight_bytes + (29 * 1024 + 5 * 4096) * 4096


def test_a_window_limits_own_and_shared_tokens():
    shape = Shape(dtype="float16", weight_bytes=0, kv_bytes=1, windows=(0, 50))
    batch = [Context(10, 100, 0), Context(30, 100, 0), Context(70, 200, 1)]
    assert shape.step_bytes(batch) == (110 + 300) + (10 + 30 + 50 + 40)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "t5"}, "model_type 't5'"),
        ({"model_type": "mixtral"}, "has experts"),
        ({"model_type": "qwen3_5_text"}, "recurrent layers"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"torch_dtype": "float32"}, "--dtype"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_it_says_why_and_does_not_guess(checkpoint, changes, reason):
    with pytest.raises(BenchError, match=reason):
        read_shape(checkpoint(**changes), None)


def test_a_hub_id_is_fetched_and_a_missing_model_points_to_the_flag(checkpoint, monkeypatch):
    files = {"ours/model": f"{checkpoint()}/config.json"}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda model, _: files[model])
    assert read_shape("ours/model", None).dtype == "bfloat16"
    for absent in ("ours/absent", f"{checkpoint()}/absent"):
        with pytest.raises(BenchError, match="--config"):
            read_shape(absent, None)
