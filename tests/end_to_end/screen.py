"""A command at a terminal, as the person in front of it sees it."""

import os
import select
import subprocess
import sys

from tests.running import PATIENCE, STOPLINE

# Makes its standard input its controlling terminal, as a shell's foreground job has it.
IN_FOREGROUND = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


class Screen:
    def __init__(self, words, environment):
        self.text, self._seen = "", 0
        self._terminal, theirs = os.openpty()
        command = [sys.executable, "-c", IN_FOREGROUND, STOPLINE, *words]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
        os.close(theirs)

    def wait_for(self, wanted):
        """Something that has not been waited for before."""
        while wanted not in self.text[self._seen :]:
            assert select.select([self._terminal], [], [], PATIENCE)[0], self.text[-300:]
            self.text += os.read(self._terminal, 1 << 16).decode()
        self._seen = self.text.index(wanted, self._seen) + len(wanted)
        return self

    def type(self, keys):
        os.write(self._terminal, keys.encode())
        return self

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._terminal)
