"""`save`: a copy of a result."""

from dataclasses import dataclass

from pipeline.commands.command import OnResult, ResultCommand
from pipeline.commands.session import Session
from pipeline.core.names import STATE
from pipeline.runtime.datasets import Output, label_footprint


@dataclass(frozen=True)
class Save(OnResult, ResultCommand):
    def write(self, session: Session) -> Output:
        dataset, state = self.result.dataset, self.result.state
        variables = {str(name): dataset.variables[name] for name in dataset.data_vars}
        variables |= {f"{STATE}/{name}": each for name, each in state.variables.items()}
        labels = self.result.labels(map(str, dataset.dims))
        output = session.start("Saving", [label_footprint(variables | labels, False)], dataset.nbytes + state.nbytes)
        output.put(variables)
        output.describe(dataset.attrs, labels)
        return output
