from pathlib import Path

from robustkit.config.shipped import get_template_path


def read_template(hook):
    return get_template_path("plugin", "hooks", f"{hook}.py").read_text()


def copy_template(hook, file_name="idea.py"):
    Path(file_name).write_text(read_template(hook))
    return f"./{file_name}"
