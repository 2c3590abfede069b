"""The hyper-connections against the reference, and the reference against transformers."""

import pytest
import torch

import blockscale as bs
from support.common import FLOAT_TYPES, INF, NAN, assert_equal, capture, randn
from support.hyper import (
    assert_collapse,
    assert_gates,
    assert_normalized,
    assert_post,
    check_post_pre,
    on_cpu,
    random_mixer,
    random_update,
)


@pytest.mark.parametrize("tokens", [0, 1, 8, 37])
@pytest.mark.parametrize("width", [64, 320, 1344, 4096, 4160, 7168, 8192, 8256])
def test_post_pre_matches_the_reference(device, tokens, width):
    update, mixer = random_update(tokens, width, device), random_mixer(width, device)
    check_post_pre(update, mixer, randn(width, device=device))


@pytest.mark.parametrize("width", [768, 4096])
@pytest.mark.parametrize("constant_weights", [False, True])
def test_many_tokens_are_updated_in_place(gpu, width, constant_weights):
    update, mixer = random_update(2053, width, gpu), random_mixer(width, gpu)
    weight = randn(width, device=gpu)
    check_post_pre(update, mixer, weight, out=update[1], constant_weights=constant_weights)


@pytest.mark.parametrize("dtype", [*FLOAT_TYPES, None])
@pytest.mark.parametrize("iterations", [1, 2, 50])
def test_the_settings_count(device, dtype, iterations):
    weight = dtype and randn(192, device=device, dtype=dtype)
    settings = {"iterations": iterations, "eps": 0.01, "norm_eps": 0.5}
    check_post_pre(random_update(5, 192, device), random_mixer(192, device), weight, **settings)


def test_post_pre_has_the_bits_of_post_and_then_pre(device):
    update, mixer = random_update(11, 1024, device), random_mixer(1024, device)
    weight = randn(1024, device=device)
    new = bs.hyper.post(*update)
    assert_post(new, *update)
    expected = new, *bs.hyper.pre(new, *mixer, norm_weight=weight)
    assert_equal(bs.hyper.post_pre(*update, *mixer, norm_weight=weight), expected)
    assert bs.hyper.post(*update, out=update[1]) is update[1]
    assert_equal(update[1], new)


@pytest.mark.parametrize("width", [64, 4096])
def test_head(device, width):
    streams, mixer = random_update(13, width, device)[1], random_mixer(width, device, 4)
    plain, weight = bs.hyper.head(streams, *mixer), randn(width, device=device)
    assert_collapse(plain, bs.reference.hyper.head(*on_cpu(streams, *mixer)), streams)
    assert_normalized(bs.hyper.head(streams, *mixer, norm_weight=weight), plain, weight)


def test_the_reference_is_transformers_mathematics():
    model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = model.DeepseekV4Config(hidden_size=128)
    connection, head = model.DeepseekV4HyperConnection(config), model.DeepseekV4HyperHead(config)
    mixer, head_mixer = random_mixer(128, "cpu"), random_mixer(128, "cpu", 4)
    connection.load_state_dict(dict(zip(("fn", "scale", "base"), mixer, strict=True)))
    head.load_state_dict(dict(zip(("hc_fn", "hc_scale", "hc_base"), head_mixer, strict=True)))
    streams = random_update(9, 128, "cpu")[1]
    with torch.no_grad():
        post, comb, x = (each[0] for each in connection(streams[None].float()))
        last = head(streams[None].float())[0]
    ours = (*bs.reference.hyper.pre(streams, *mixer), bs.reference.hyper.head(streams, *head_mixer))
    torch.testing.assert_close([each.float() for each in ours], [x, post, comb, last])


def test_comb_weighs_old_stream_i_in_new_stream_j(device):
    y, streams, post, comb = random_update(1, 64, device)
    comb.zero_()[0, 1, 3] = 1
    new = bs.hyper.post(y, streams, post.zero_(), comb)
    assert_equal(new[0, 3], streams[0, 1])
    assert not new[0, :3].any()


@pytest.mark.parametrize("poison", [NAN, INF])
def test_a_spoilt_token_harms_no_other(device, poison):
    update, mixer = random_update(19, 1024, device), random_mixer(1024, device)
    options = {"norm_weight": randn(1024, device=device), "return_fp8": True}

    def results():
        *floats, fp8 = bs.hyper.post_pre(*update, *mixer, **options)
        return [*floats, fp8.dequantize()]

    clean = results()
    for token, operand in enumerate(update):
        operand[3 * token].view(-1)[1] = poison
    is_spoilt = torch.tensor([token in (0, 3, 6, 9) for token in range(19)], device=device)
    spoilt = results()
    assert_equal([each[~is_spoilt] for each in spoilt], [each[~is_spoilt] for each in clean])
    assert all(each[is_spoilt].isnan().all() for each in spoilt[1:])


def test_extreme_logits_give_finite_gates(device):
    streams, (fn, scale, base) = random_update(1, 64, device)[1], random_mixer(64, device)
    for _ in range(20):
        mixer = fn.zero_(), scale, base.normal_().sign() * 80
        x, *gates = bs.hyper.pre(streams, *mixer)
        expected_x, *expected_gates = bs.reference.hyper.pre(*on_cpu(streams, *mixer))
        assert_collapse(x, expected_x, streams)
        assert_gates(gates, expected_gates)


def test_streams_of_zeros_give_zeros(device):
    streams = torch.zeros(2, 4, 64, dtype=torch.bfloat16, device=device)
    weight = randn(64, device=device)
    x, *gates = bs.hyper.pre(streams, *random_mixer(64, device), norm_weight=weight)
    assert not x.any()
    assert all(each.isfinite().all() for each in gates)


def test_a_token_s_bits_depend_on_no_batch(device):
    update, mixer = random_update(300, 2048, device), random_mixer(2048, device)
    weight = randn(2048, device=device)
    whole = bs.hyper.post_pre(*update, *mixer, norm_weight=weight)
    for part, num_sms in ((slice(0, 1), None), (slice(5, 22), None), (slice(3, 300), 8)):
        with bs.options(num_sms=num_sms):
            got = bs.hyper.post_pre(*(each[part] for each in update), *mixer, norm_weight=weight)
        assert_equal(got, [each[part] for each in whole])


def test_a_graph_chains_calls_on_new_data(gpu):
    update, mixer = random_update(5, 4096, gpu), random_mixer(4096, gpu)
    weight = randn(4096, device=gpu)

    def chain(after_each=lambda: None):
        y, streams, post, comb = update
        for step in range(40):
            streams, y, post, comb = bs.hyper.post_pre(
                y, streams, post, comb, *mixer, norm_weight=weight, constant_weights=step % 2 == 1
            )
            after_each()
        return streams

    graph, result = capture(chain)
    update[0].normal_()
    graph.replay()
    assert_equal(result, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_all_four_compile(auto_device, backend):
    def layers(update, mixer, head_mixer, weight):
        streams, y, post, comb, fp8 = bs.hyper.post_pre(
            *update, *mixer, norm_weight=weight, return_fp8=True
        )
        bs.hyper.post(y, streams, post, comb, out=streams)
        return fp8.scales, bs.hyper.pre(streams, *mixer), bs.hyper.head(streams, *head_mixer)

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, backend=backend)
    mixers = random_mixer(128, auto_device), random_mixer(128, auto_device, 4)
    arguments = random_update(3, 128, auto_device), *mixers, randn(128, device=auto_device)
    assert_equal(compiled(*arguments), layers(*arguments))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("streams", zeros(2, 256), r"streams must have shape \[T, 4, D\]"),
        ("streams", zeros(2, 3, 64), r"streams must have shape \[T, 4, D\]"),
        ("streams", zeros(2, 4, 96), "streams must have D a positive multiple of 64"),
        ("streams", zeros(2, 4, 0), "streams must have D a positive multiple of 64"),
        ("streams", zeros(2, 4, 64).half(), "streams must be a tensor of bfloat16"),
        ("y", zeros(3, 64), r"y must have shape \[2, 64\]"),
        ("post", zeros(2, 4, 1).float(), r"post must have shape \[2, 4\]"),
        ("comb", zeros(2, 4, 4), "comb must be a tensor of float32"),
        ("fn", zeros(4, 256).float(), r"fn must have shape \[24, 256\]"),
        ("scale", 1.0, "scale must be a tensor of float32"),
        ("base", zeros(24).float().to("meta"), "base must be on cpu"),
        ("norm_weight", zeros(256), r"norm_weight must have shape \[64\]"),
        ("iterations", 0, "iterations must be an integer from 1 to 1000"),
        ("iterations", 1001, "iterations must be an integer from 1 to 1000"),
        ("eps", -1.0, "eps must be finite and not negative"),
        ("norm_eps", NAN, "norm_eps must be finite and not negative"),
        ("out", zeros(2, 64, 4).mT, "out must hold each token contiguously"),
        ("out", zeros(513)[1:].view(2, 4, 64), "out must have rows that are aligned to 16 bytes"),
        ("return_fp8", "yes", "return_fp8 must be one of False, True"),
        ("constant_weights", None, "constant_weights must be one of False, True"),
    ],
)
def test_a_bad_argument_is_named(name, value, message):
    names = ("y", "streams", "post", "comb", "fn", "scale", "base")
    good = dict(zip(names, (*random_update(2, 64, "cpu"), *random_mixer(64, "cpu")), strict=True))
    with pytest.raises(ValueError, match=f"^hyper.post_pre: {message}"):
        bs.hyper.post_pre(**good | {name: value})


def test_out_is_the_streams_or_apart_from_all(device):
    y, streams, post, comb = random_update(3, 64, device)
    with pytest.raises(ValueError, match="out must not overlap streams"):
        bs.hyper.post(y[:2], streams[:2], post[:2], comb[:2], out=streams[1:])
    with pytest.raises(ValueError, match="out must not overlap y"):
        bs.hyper.post(streams[:, 0], streams, post, comb, out=streams)
