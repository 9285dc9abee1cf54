import re
import runpy
from pathlib import Path

from sklearn.datasets import dump_svmlight_file, load_digits

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr("sys.argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def figures(label, text):
    return [float(figure) for figure in re.findall(rf"{label} ([\d.]+)", text)]


def test_own_module_learns_the_digits(monkeypatch, capsys):
    output = run("evolutional_dropout.py", monkeypatch, capsys)
    assert figures("Test accuracy:", output)[0] > 0.93
    assert figures("net.2: the strongest unit is", output)[0] > 1.5


def test_theory_gains_on_raw_digits_and_is_uniform_after_normalising(monkeypatch, capsys):
    output = run("dropout_theory.py", monkeypatch, capsys)
    assert figures("ratio", output)[0] < 0.9
    assert figures("ratio", output)[2:] == [1, 1]
    assert figures("over smallest", output)[1] == 1

    pixels, digits = load_digits(return_X_y=True)
    dump_svmlight_file(pixels / 16, digits % 2, "digits.txt")
    from_file = run("dropout_theory.py", monkeypatch, capsys, "digits.txt")
    assert figures("ratio", from_file) == figures("ratio", output)[:2]
