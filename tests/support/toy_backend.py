"""A whole backend in one module. Its model is a text file of words, each with its translation."""

from sageserve.backends.interface import Failure, ModelBackend
from sageserve.backends.loader import BACKENDS
from sageserve.backends.replies import make_reply
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Capabilities


class GlossaryBackend(ModelBackend):
    capabilities = Capabilities(batch_mode="list", fuses_batches=True)

    @staticmethod
    def recognizes(setup):
        return (setup.model_dir / "glossary.txt").is_file()

    @staticmethod
    def load_model(setup):
        lines = (setup.model_dir / "glossary.txt").read_text().splitlines()
        return dict(line.split("=") for line in lines)

    def decode(self, request):
        return request.body.decode().split()

    def predict(self, inputs):
        return [self._translate(words, len(inputs)) for words in inputs]

    def encode(self, request, prediction):
        return make_reply(request, prediction, "text/plain")

    def _translate(self, words, batch_size):
        if words == ["batch?"]:
            return str(batch_size)
        if unknown := [word for word in words if word not in self.model]:
            return Failure(BadRequest(f"The glossary lacks {unknown[0]}."))
        if len(words) == 1:
            return self.model[words[0]]
        return (f"{self.model[word]};" for word in words)


BACKENDS.insert(0, GlossaryBackend)  # In the source, this is an entry in that list.
