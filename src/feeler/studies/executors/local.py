"""The default executor."""

from collections import deque

from feeler.commands.resume import resume
from feeler.studies.executors.base import format_error, is_resumable
from feeler.studies.planning import PlannedRun, StudyPlan
from feeler.utils.terminal import print_message


class LocalExecutor:
    """An `Executor` that executes runs sequentially in this process."""

    def __init__(self, plan: StudyPlan, progress: bool) -> None:
        self._plan = plan
        self._progress = progress
        self._queue: deque[PlannedRun] = deque()

    def submit_run(self, planned: PlannedRun) -> None:
        self._queue.append(planned)

    def wait_for_run(self) -> tuple[PlannedRun, str | None]:
        planned = self._queue.popleft()
        if self._progress:
            print_message(planned)
        try:
            # `resume` on a finished run would complete the user's interrupted overwrite or extension of it.
            if not planned.run.finished:
                self._train_run(planned)
            self._plan.get_evaluation_spec(planned.arm).evaluate_run(planned.run)
        except Exception as error:
            if self._progress:
                print_message(f"Failed: {format_error(error)}")
            return planned, format_error(error)
        return planned, None

    def close(self) -> None:
        self._queue.clear()

    def _train_run(self, planned: PlannedRun) -> None:
        if is_resumable(planned.run):
            resume(planned.run, progress=self._progress, report=False)
        else:
            self._plan.create_job(planned).run_training(planned.run.path, overwrite=True, progress=self._progress)
