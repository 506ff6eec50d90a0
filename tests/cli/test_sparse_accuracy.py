"""python -m benchmarks.sparse and benchmarks.int8, on tiny models with random weights."""

import collections
import json
from xml.etree import ElementTree

import pytest
import tokenizers
import torch
import transformers
from PIL import Image

import flash_attn_rocm
from benchmarks import int8, layers
from benchmarks.sparse import chart, dinov2, errors, results, speeds
from benchmarks.sparse.command import main
from benchmarks.sparse.results import Errors, Peer, PictureError, Results, Speed, Speeds
from flash_attn_rocm._cli.bench import measure, workloads

CPU = torch.device("cpu")
ROWS = [PictureError("a", 0.1, [0.03, 0.09], 0), PictureError("b", 0.1, [0.01, 0.03], 0)]
ROWS += [PictureError("a", 0.2, [0.01, 0.03], 0), PictureError("a", 0.3, [0.01, 0.0], 1)]
ERRORS = Errors("Real <layers>", "one device", [*ROWS, PictureError("a", 0.5, [0.01], 0)])
TIMED = [Speed(0.1, 4.0, False), Speed(0.2, 2.0, False), Speed(0.3, 1.5, False), Speed(0.5, 1.0, True)]
SPEEDS = Speeds("a shape", "another device", 17.4, 9.5, TIMED)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a model with patches of 2 x 2 pixels, and a photograph."""
    folder = tmp_path_factory.mktemp("accuracy")
    torch.manual_seed(0)
    config = transformers.Dinov2Config(
        hidden_size=128, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=2, initializer_range=0.1
    )
    transformers.Dinov2Model(config).save_pretrained(folder / "tiny")
    Image.fromarray(torch.randint(256, (30, 40, 3), dtype=torch.uint8).numpy()).save(folder / "noise.png")
    return folder


def measure_on(folder, output, *arguments):
    where = ["--model", str(folder / "tiny"), "--output", str(output), "--device", "cpu"]
    main(["measure", str(folder / "noise.png"), *where, *arguments])
    return json.loads(output.read_bytes())


def test_the_error_falls_as_more_is_kept(folder, tmp_path, capsys):
    found = measure_on(folder, tmp_path / "out.json", "--side", "128", "--keep", "0.4", "0.1")
    few, many = found["errors"]["rows"]
    assert (few["picture"], few["keep"], few["exact_layers"], len(few["layers"])) == ("noise", 0.1, 0, 2)
    assert few["worst"] > few["mean"] > many["mean"] > 0
    assert "tiny at 4,096 patches" in found["errors"]["data"]
    assert "ran exact" not in capsys.readouterr().out


def test_a_picture_too_small_for_sparse_attention_says_so(folder, tmp_path, capsys):
    found = measure_on(folder, tmp_path / "out.json", "--side", "16")
    assert [(row["exact_layers"], row["worst"]) for row in found["errors"]["rows"]] == [(2, 0)] * 6
    assert found["speeds"] is None
    assert capsys.readouterr().out.count("noise (ran exact in 2 of 2 layers)") == 6


def test_the_layers_are_those_of_the_models_own_attention(folder, monkeypatch):
    model, picture = layers.load(str(folder / "tiny"), CPU).float(), dinov2.pixels(folder / "noise.png", 12)
    real, expected = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*inputs, **options):
        expected.append([x.transpose(1, 2)[:, 1:] for x in inputs[:3]])  # Without the class token.
        return real(*inputs, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    model(picture)
    assert len(expected) == 2
    torch.testing.assert_close(dinov2.layers(model, picture), expected, atol=1e-4, rtol=1e-4)


def test_a_photograph_is_cropped_and_normalised(tmp_path):
    image = Image.new("RGB", (60, 10))
    image.paste((255, 0, 51), (15, 0, 45, 10))
    image.save(tmp_path / "wide.png")
    colour = torch.tensor([(1 - 0.485) / 0.229, -0.456 / 0.224, (0.2 - 0.406) / 0.225])
    torch.testing.assert_close(dinov2.pixels(tmp_path / "wide.png", 6), colour.view(1, 3, 1, 1).expand(1, 3, 6, 6))


def test_layers_from_elsewhere_get_their_relative_errors(monkeypatch):
    def sparse(q, k, v, keep, int8):
        return flash_attn_rocm.flash_attn_func(q, k, v) * (1 + 0.01 * q.shape[1] / keep)

    monkeypatch.setattr(flash_attn_rocm, "sparse_attn_func", sparse)
    layers = (torch.randn(3, 1, tokens, 2, 8) for tokens in (2, 7, 3))
    rows = errors.measure([("mine", layers)], [0.5, 1], "").rows
    assert [x for row in rows for x in (row.mean, row.worst)] == pytest.approx([0.08, 0.14, 0.04, 0.07], rel=1e-4)
    with pytest.raises(ValueError, match=r"mine: at keep 1 .*nan"):
        errors.measure([("mine", [torch.full((3, 1, 2, 2, 8), torch.nan)])], [1], "")


@pytest.mark.parametrize("has_own_loops", [False, True])
def test_a_speed_is_the_exact_time_over_the_sparse_one(monkeypatch, has_own_loops):
    counts = collections.Counter()

    def sparse(q, k, v, keep, int8):
        counts["forward_sparse" if keep < 0.5 else "forward"] += 1
        return q

    monkeypatch.setattr(flash_attn_rocm, "sparse_attn_func", sparse)
    monkeypatch.setattr(flash_attn_rocm, "kernel_calls", counts.copy)
    monkeypatch.setattr(speeds, "has_own_loops", lambda _: has_own_loops)
    monkeypatch.setattr(measure.Stopwatch, "median_seconds", lambda _, timers, __: [8, 2, 8, 5][: len(timers)])
    found = speeds.measure(workloads.video("video", (2, 3, 4), 2), [0.1, 0.9], CPU, 1)
    assert found.rows == [Speed(0.1, 4, False), Speed(0.9, 1, True)]
    assert (found.exact_ms, found.own_loop_ms) == (8000, 5000 if has_own_loops else None)
    assert found.data == "24 tokens x 2 heads x 128, bfloat16, synthetic video"


def test_points_lie_at_their_speeds_and_errors():
    peers = [Peer("mean", 4, 0.04, ""), Peer("worst", 4, 0.09, ""), Peer("slow", 1, 0.01, "")]
    dots = ElementTree.fromstring(chart.draw(ERRORS, SPEEDS, peers)).findall("{*}circle")
    worst, _, fast, middle, *of_peers, slow = ((float(dot.get("cx")), float(dot.get("cy"))) for dot in dots)
    assert of_peers == [fast, worst]
    assert fast[0] - middle[0] == pytest.approx(2 * (middle[0] - slow[0]), abs=0.3) != 0
    assert slow[1] - middle[1] == pytest.approx(middle[1] - fast[1], abs=0.3) != 0
    assert fast[0] > slow[0]
    assert fast[1] < slow[1]


def test_two_runs_join_in_a_chart_that_names_its_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results.write(tmp_path / "gpu.json", Results(Errors("Earlier layers", "", ROWS), SPEEDS))
    results.write(tmp_path / "cpu.json", Results(errors=ERRORS))
    (tmp_path / "peers.json").write_text('[{"name": "Sol", "speed": 5, "error": 0.17, "source": "a note"}]')
    main(["chart", "gpu.json", "cpu.json", "--peers", "peers.json", "--output", "chart.svg"])
    words = " ".join(filter(str.strip, ElementTree.parse("chart.svg").getroot().itertext()))
    assert "Error: Real <layers>; one device. Pictures: a, b." in words
    assert "a shape; another device. Our exact attention takes 17.4 ms in the shared loop" in words
    assert "lack a measurement: keep 0.3, 0.5. Sol: a note" in words


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("measure --device cpu", "name some photographs"),
        ("measure absent.jpg --device cpu", "no such photograph: absent.jpg"),
        ("measure cpu.json --device cpu", "cannot identify image file"),
        ("measure cpu.json --device cpu --keep 15", "keep is 15.0"),
        ("chart cpu.json", "no run has speeds"),
        ("chart cpu.json exact.json", "no keep has both"),
        ("chart peers.json", "peers.json is not the result of a measurement"),
        ("chart cpu.json exact.json --peers peers.json", "Sol needs a speed above 0, and an error that is a fraction"),
    ],
)
def test_bad_input_is_explained(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    results.write(tmp_path / "cpu.json", Results(errors=ERRORS))
    results.write(tmp_path / "exact.json", Results(speeds=Speeds("", "", 1, None, TIMED[3:])))
    (tmp_path / "peers.json").write_text('[{"name": "Sol", "speed": 5, "error": 17, "source": ""}]')
    with pytest.raises(SystemExit):
        main([*arguments.split(), "--output", "out"])
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_the_error_of_8_bits(folder, tmp_path, capsys):
    sizes = {"hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    transformers.LlamaModel(transformers.LlamaConfig(vocab_size=9, num_hidden_layers=2, **sizes)).save_pretrained(
        tmp_path
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(9)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    (tmp_path / "text").write_text("3 1 4 1 5 8 2 6 " * 8)
    arguments = ["--photograph", folder / "noise.png", "--vision-model", folder / "tiny", "--device", "cpu"]
    arguments = [*map(str, [*arguments, "--text", tmp_path / "text", "--language-model", tmp_path]), "--tokens"]
    int8.main([*arguments, "64"])
    means = [float(line.split("|")[2]) for line in capsys.readouterr().out.splitlines()[4:]]
    assert len(means) == 4
    assert all(0.2 < mean < 1.6 for mean in means)
    with pytest.raises(SystemExit, match="1"):
        int8.main([*arguments, "81"])
    assert "the text has 64 tokens; it needs 81" in capsys.readouterr().err
