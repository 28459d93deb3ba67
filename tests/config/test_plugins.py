"""Users' own types."""

import sys
from pathlib import Path

import numpy as np
import pytest

import mstrain
from mstrain.errors import UsageError
from tests.config.helpers import (
    command,
    experiment,
    extended,
    logged,
    refusal,
    resolved,
    trained,
    weights,
    write,
)

EVERY_KIND = """
    import numpy as np
    import mstrain
    from mstrain import Parameter, nn, ops
    from mstrain.data import Dataset, Source, Split

    @mstrain.register("numbers")
    class Numbers(Source):
        def __init__(self, path):
            self.path = path

        def load(self, seed):
            x = np.loadtxt(self.path, ndmin=2)
            return Dataset(Split(x, 10 * x))

    @mstrain.register
    class Scale(nn.Cell):
        def __init__(self, size: int, start: float = 1.0):
            super().__init__()
            self.factor = Parameter(np.full(size, start, np.float32))

        @classmethod
        def infer_arguments(cls, spec):
            return {"size": spec.shape[-1]}

        def construct(self, x):
            return x * self.factor

    @mstrain.register
    class Cubed(nn.LossBase):
        def construct(self, outputs, labels):
            return self.get_loss(abs(outputs - labels) ** 3)

    @mstrain.register
    class Sign(nn.Optimizer):
        def apply(self, updates):
            for update in updates:
                update.descend(ops.sign(update.gradient) * update.rate)

    @mstrain.register("harmonic")
    class Harmonic(nn.Schedule):
        def decay(self, steps):
            return self.max_lr / (steps + 1)
"""


def cell(name="Mine", arguments="", body="x"):
    return f"""
        import mstrain

        @mstrain.register
        class {name}(mstrain.nn.Cell):
            def __init__(self, {arguments}):
                super().__init__()
                self.given = {{k: v for k, v in locals().items() if k not in ("self", "__class__")}}

            def construct(self, x):
                return {body}
    """


def test_plugins_of_every_kind_train(mode):
    write("project/mine.py", EVERY_KIND)
    write("project/x.txt", "1\n2\n")
    config = write(
        "project/run.yaml",
        """
        plugins: [mine.py]
        data: {type: numbers, path: x.txt}
        network: {type: scale, start: 2}
        loss: Cubed
        optimizer: {type: Sign, learning_rate: {type: harmonic, max_lr: 1}}
        train: {steps: 3}
        """,
    )
    run = trained(f"mode={mode}", config=config)
    assert logged(run, "loss") == pytest.approx([4.5 * (10 - w) ** 3 for w in (2, 3, 3.5)])
    np.testing.assert_allclose(weights(run)["factor"], [2 + 1 + 1 / 2 + 1 / 3], rtol=1e-6)
    np.testing.assert_equal(weights(trained(config=run / "config.yaml")), weights(run))


def test_a_loss_gets_every_output_and_then_the_label():
    write(
        "mine.py",
        """
        import mstrain

        @mstrain.register
        class Widths(mstrain.nn.Cell):
            def construct(self, first, second, label):
                return first.sum() * 0 + 100 * first.shape[1] + 10 * second.shape[1] + label.ndim
        """,
    )
    run = trained("plugins=mine.py", "loss=Widths", "network.outputs=[fc, 2]")
    assert logged(run, "loss") == [531, 531]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("mine.py", "mine"),
        ("my cells/é.py", "my cells/é.py"),
        ("random.py", "random.py"),
        ("package/__init__.py", "package"),
    ],
)
def test_a_plugin_is_found_beside_its_config(file, name, tmp_path):
    write(f"project/{file}", cell())
    config = write("project/run.yaml", f"extends: ../base.yaml\nplugins: {name}")
    found = resolved("network.1=mine", config=config)
    assert (found["plugins"], found["network"][1]) == ([str(tmp_path / "project" / file)], "Mine")
    assert hasattr(sys.modules["random"], "randint")


def test_a_plugin_may_be_an_installed_module(monkeypatch):
    write("site/installed_cells/more.py", cell())
    monkeypatch.syspath_prepend("site")
    found = resolved("plugins=installed_cells.more", "network.1=Mine")
    assert found["plugins"] == ["installed_cells.more"]
    assert "there is no module `installed_cells.less`" in refusal("plugins=installed_cells.less")


def test_a_plugin_may_import_another():
    write("project/first_cells.py", cell())
    write("project/second.py", "import first_cells")
    found = resolved("plugins=[project/first_cells.py, project/second.py]", "network.1=Mine")
    assert found["network"][1] == "Mine"


@pytest.mark.parametrize("name", ["Dense", "dense", "Sequential"])
def test_a_plugin_cannot_take_a_name_that_is_in_use(name):
    write("mine.py", cell(name))
    assert 'choose another with @register("name")' in refusal("plugins=mine.py")


def test_arguments_follow_their_annotations(tmp_path):
    write("mine.py", cell(arguments="sizes: tuple[int, ...], flag=True, table_path=None, rest=0"))
    keys = "type: Mine, sizes: 3, flag: no, table_path: t.txt, rest: {a: [1]}"
    network = experiment("plugins=mine.py", f"network.1={{{keys}}}").network
    assert network.cells()[1].given == {
        "sizes": (3,),
        "flag": False,
        "table_path": str(tmp_path / "t.txt"),
        "rest": {"a": [1]},
    }
    assert "did you mean `flag`?" in refusal("plugins=mine.py", "network.1={type: Mine, flg: 1}")


@pytest.mark.parametrize(
    "body",
    [
        "super().__init__(out_channels=7, has_bias=False, **kwargs)",
        "super().__init__(5, 7, has_bias=False, **kwargs)",
        "mstrain.nn.Dense.__init__(self, 5, 7, has_bias=False, **kwargs)",
        "kwargs.setdefault('has_bias', False); super().__init__(**kwargs | {'out_channels': 7})",
        "kwargs.update(out_channels=7, has_bias=False); super().__init__(**kwargs)",
    ],
)
def test_what_a_subclass_gives_its_base_is_neither_asked_for_nor_written_down(body):
    write(
        "mine.py",
        f"""
        import mstrain

        @mstrain.register
        class Seven(mstrain.nn.Dense):
            def __init__(self, **kwargs):
                {body}
        """,
    )
    run = trained("plugins=mine.py", "network.1={type: Seven, weight_init: ones}")
    again = experiment(config=run / "config.yaml").network.cells()[1]
    assert [each.asnumpy().tolist() for each in again.get_parameters()] == [[[1] * 5] * 7]


def write_subclass_of_dense(body):
    write(
        "mine.py",
        f"""
        import mstrain

        @mstrain.register
        class Bare(mstrain.nn.Dense):
            def __init__(self, **kwargs):
                {body}
        """,
    )


def test_an_argument_that_a_subclass_takes_from_kwargs_stays_a_key():
    write_subclass_of_dense("super().__init__(has_bias=kwargs.pop('has_bias', False), **kwargs)")
    for keys, count in ("", 1), (", has_bias: true", 2):
        made = experiment("plugins=mine.py", f"network.1={{type: Bare, out_channels: 7{keys}}}")
        assert len(made.network.cells()[1].trainable_params()) == count


@pytest.mark.parametrize(
    "body",
    [
        "kwargs['has_bias'] = False; super().__init__(**kwargs)",
        "kwargs.setdefault('has_bias', False); super().__init__(**kwargs)",
        "super().__init__(has_bias=False, **kwargs)",
    ],
)
def test_a_run_resumes_whose_config_has_the_default_of_the_base_class(body):
    write_subclass_of_dense(body)
    overrides = "plugins=mine.py", "network.1={type: Bare, out_channels: 7}"
    run = trained(*overrides)
    text = (run / "config.yaml").read_text()
    assert text.count("type: Bare") == 1

    def resume_with(key):
        (run / "config.yaml").write_text(text.replace("type: Bare", f"type: Bare, {key}"))
        return mstrain.run("base.yaml", *overrides, out=run, resume=True)

    assert resume_with("has_bias: true")["run_dir"] == str(run)
    with pytest.raises(UsageError, match="weight_init` was"):
        resume_with("weight_init: ones")


@pytest.mark.parametrize(
    ("source", "line", "error"),
    [
        ("\nx = 1\nx / 0", 2, "ZeroDivisionError"),
        ("def broken(:", 1, "SyntaxError"),
        ("import absent_library", 1, "ModuleNotFoundError"),
        (cell(body="x.shap"), 10, "AttributeError"),
    ],
    ids=["running", "syntax", "import", "construct"],
)
def test_a_fault_in_a_plugin_shows_its_traceback_and_none_of_ours(source, line, error):
    write("mine.py", source)
    result = command("check", extended("plugins: mine.py"), "network.1=Mine")
    assert result.exit_code == 2
    assert f'mine.py", line {line}' in result.stderr
    assert error in result.stderr
    assert result.stderr.count('File "') == 1


def test_what_a_plugin_prints_stays_out_of_json():
    write("mine.py", "print('hello')")
    result = command("schema", "--plugin", Path("mine.py"))
    assert (result.stdout[0], result.stderr) == ("{", "hello\n")


@pytest.mark.parametrize("name", ["LSTM", "UNet"])
def test_a_newer_built_in_type_gives_way_to_a_plugins(name):
    source = f"import mstrain\n@mstrain.register\nclass {name}(mstrain.nn.ReLU): ...\n"
    write("own.py", source)
    built = experiment("plugins=own.py", f"network=[Flatten, {name}, Dense]")
    assert isinstance(built.network.cells()[1], mstrain.nn.ReLU)
    write("basic.py", source.replace(name, "Tanh"))
    assert "already uses that name" in refusal("plugins=basic.py")
