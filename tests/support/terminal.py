"""A shell in tmux."""

import subprocess

from support.processes import wait_for


class Terminal:
    def __init__(self, box, columns=120, lines=40):
        self._tmux = ["tmux", "-u", "-S", box.directory / "tmux", "-f", "/dev/null"]
        shell = "PS1='ready> ' exec bash --norc"
        box.start([*self._tmux, "new", "-d", "-x", columns, "-y", lines, shell]).wait()
        self.expect("ready>")

    def keys(self, *keys):
        subprocess.run([*self._tmux, "send-keys", *keys], check=True)

    def screen(self, *flags):
        return subprocess.check_output([*self._tmux, "capture-pane", "-p", "-J", *flags], text=True)

    def state(self, name):
        return subprocess.check_output([*self._tmux, "display", "-p", f"#{{{name}}}"], text=True)

    def close(self):
        subprocess.run([*self._tmux, "kill-server"], check=True)

    def expect(self, text):
        try:
            wait_for(lambda: text in self.screen(), repr(text), timeout=60)
        except BaseException:  # pytest's own timeout too
            print(self.screen())
            raise
