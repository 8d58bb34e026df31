"""A fake IBM Quantum HTTP service on the loopback interface, for tests with IBM's real client."""

import base64
import json
import socket
import threading
import time
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlparse

from ibm_quantum_schemas.common import CompressedTensorModel
from ibm_quantum_schemas.executor.version_2_0.models import QuantumProgramResultModel
from qiskit_aer.primitives import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeJakartaV2, FakeManilaV2
from qiskit_ibm_runtime.quantum_program.params_converters import QUANTUM_PROGRAM_PARAMS_CONVERTERS

SNAPSHOTS = {"ibm_manila": FakeManilaV2(), "ibm_jakarta": FakeJakartaV2()}
API_TOKEN = "fake-api-token"
JOB_FAILURE_REASON = "cryostat temperature out of range"
_POLLS_UNTIL_FINAL_STATUS = 3


class SubmitFault(Enum):
    """A fault to inject into the submission of a job."""

    DISCONNECT_BEFORE_ACCEPT = auto()
    DISCONNECT_AFTER_ACCEPT = auto()
    HANG_AFTER_ACCEPT = auto()
    BAD_GATEWAY_AFTER_ACCEPT = auto()
    BAD_GATEWAY_AFTER_COMPLETION = auto()
    TOO_MANY_REQUESTS = auto()
    BAD_REQUEST = auto()


_FAULTS_WITHOUT_JOB = {SubmitFault.DISCONNECT_BEFORE_ACCEPT, SubmitFault.TOO_MANY_REQUESTS, SubmitFault.BAD_REQUEST}
_FAULT_RESPONSES = {
    SubmitFault.BAD_GATEWAY_AFTER_ACCEPT: (502, {}),
    SubmitFault.BAD_GATEWAY_AFTER_COMPLETION: (502, {}),
    SubmitFault.TOO_MANY_REQUESTS: (429, {}),
    SubmitFault.BAD_REQUEST: (400, {}),
}
"""The HTTP status and JSON document that each fault returns. A fault that is not listed closes the connection."""


@dataclass
class FakeJob:
    """A job that the fake service has accepted."""

    id: str
    backend: str
    tags: list
    params: dict
    status: str = "Queued"
    poll_count: int = 0

    def decode_program(self):
        converter = QUANTUM_PROGRAM_PARAMS_CONVERTERS[self.params["schema_version"]]
        return converter.decoder(converter.model.model_validate(self.params))[0]

    def build_status_document(self):
        job_state = {"status": self.status, "reason": JOB_FAILURE_REASON if self.status == "Failed" else None}
        return {
            "id": self.id,
            "backend": self.backend,
            "program": {"id": "executor"},
            "tags": self.tags,
            "state": job_state,
        }

    def build_result_document(self):
        """Simulate the job's circuits without noise, and return the results in IBM's JSON format.

        An assertion fails if the job's device does not support one of the instructions.
        """
        program = self.decode_program()
        target = SNAPSHOTS[self.backend].target
        item_results = []
        for program_item in program.items:
            for instruction in program_item.circuit.data:
                instruction_name = instruction.name
                qubit_indices = tuple(program_item.circuit.find_bit(qubit).index for qubit in instruction.qubits)
                assert instruction_name == "barrier" or target.instruction_supported(instruction_name, qubit_indices), (
                    instruction
                )
            parameter_values = program_item.circuit_arguments if program_item.circuit.num_parameters else None
            [result] = SamplerV2(seed=1).run([(program_item.circuit, parameter_values)], shots=program.shots).result()
            tensors_by_register = {
                register_name: CompressedTensorModel.from_numpy(bit_array.to_bool_array(order="little"))
                for register_name, bit_array in result.data.items()
            }
            item_results.append({"results": tensors_by_register, "metadata": {}})
        echoed_fields = {key: self.params["quantum_program"][key] for key in ("passthrough_data", "semantic_role")}
        result_model = QuantumProgramResultModel(data=item_results, metadata={"chunk_timing": []}, **echoed_fields)
        return result_model.model_dump(mode="json")


@dataclass
class FakeIbmService:
    """A fake IBM Quantum service that stores jobs and answers API requests. Tests set its fields to inject faults."""

    jobs: list = field(default_factory=list)
    completes_jobs: bool = True
    """Whether a queued job gets `final_status` on its third successful poll. If false, polls leave it queued."""
    final_status: str = "Completed"
    remaining_quota_s: float = 600
    offline_backends: set = field(default_factory=set)
    queue_lengths: dict = field(default_factory=dict)
    submit_faults: deque = field(default_factory=deque)
    """The `SubmitFault` to inject into each of the next submissions."""
    failing_poll_count: int = 0
    """The number of upcoming status polls that get HTTP status 429."""

    @property
    def billed_circuit_count(self):
        """The number of circuits in completed jobs."""
        return sum(len(job.decode_program().items) for job in self.jobs if job.status == "Completed")

    def handle_request(self, method, path_segments, query, body):
        """Execute one API request, which may submit, advance or cancel a job.

        Return the response's HTTP status and JSON document. Return None if the route is unknown, or if an injected
        fault drops the response. The caller then closes the connection.
        """
        match method, path_segments:
            case "POST", ["identity", "token"]:
                return 200, {"access_token": _make_unsigned_jwt(), "expires_in": 3600}
            case "GET", ["backends"]:
                return 200, {"devices": [{"name": name} for name in SNAPSHOTS]}
            case "GET", ["backends", name, "status"]:
                return 200, {
                    "state": name not in self.offline_backends,
                    "status": "active",
                    "length_queue": self.queue_lengths.get(name, 0),
                }
            case "GET", ["backends", name, resource]:
                backend_snapshot = SNAPSHOTS[name]
                file_name = (
                    backend_snapshot.conf_filename if resource == "configuration" else backend_snapshot.props_filename
                )
                return 200, json.loads(Path(backend_snapshot.dirname, file_name).read_text()) | {"backend_name": name}
            case "GET", ["instances", "usage"]:
                return 200, {
                    "usage_limit_seconds": 600,
                    "usage_consumed_seconds": 600 - self.remaining_quota_s,
                    "usage_limit_reached": self.remaining_quota_s <= 0,
                }
            case "POST", ["jobs"]:
                return self._submit_job(json.loads(body))
            case "GET", ["jobs"]:
                status_documents = [
                    job.build_status_document() for job in self.jobs if set(query["tags"]) <= set(job.tags)
                ]
                return 200, {"jobs": status_documents, "count": len(status_documents)}
            case _, ["jobs", job_id, *subpath]:
                job = next((job for job in self.jobs if job.id == job_id), None)
                return self._handle_job_request(job, subpath) if job else (404, {})

    def _submit_job(self, request_document):
        fault = self.submit_faults.popleft() if self.submit_faults else None
        job = FakeJob(
            f"job{len(self.jobs)}", request_document["backend"], request_document["tags"], request_document["params"]
        )
        if fault not in _FAULTS_WITHOUT_JOB:
            self.jobs.append(job)
        if fault is SubmitFault.BAD_GATEWAY_AFTER_COMPLETION:
            job.status = "Completed"
        if fault is SubmitFault.HANG_AFTER_ACCEPT:
            time.sleep(3)
        if fault is not None:
            return _FAULT_RESPONSES.get(fault)
        return 200, {"id": job.id, "backend": job.backend}

    def _handle_job_request(self, job, subpath):
        if subpath == ["cancel"]:
            job.status = "Cancelled"
        elif subpath == ["results"]:
            return 200, job.build_result_document() if job.status == "Completed" else {}
        elif self.failing_poll_count:
            self.failing_poll_count -= 1
            return 429, {}
        elif self.completes_jobs and job.status == "Queued":
            job.poll_count += 1
            if job.poll_count == _POLLS_UNTIL_FINAL_STATUS:
                job.status = self.final_status
        return 200, job.build_status_document()


def _make_unsigned_jwt():
    header = {"alg": "none"}
    claims = {"iat": int(time.time()), "exp": int(time.time()) + 3600}
    encoded_segments = [base64.urlsafe_b64encode(json.dumps(segment).encode()) for segment in (header, claims, "")]
    return b".".join(encoded_segments).decode().replace("=", "")


@contextmanager
def serve_fake_ibm_service(monkeypatch):
    """Serve a `FakeIbmService` on loopback from a background thread, and yield the service.

    `monkeypatch` sets the environment variables that point IBM's client at the service, also in child processes.
    """
    service = FakeIbmService()

    class RequestHandler(BaseHTTPRequestHandler):
        def forward_request(self):
            url = urlparse(self.path)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path_segments = url.path.removeprefix("/experimental").strip("/").split("/")
            response = service.handle_request(self.command, path_segments, parse_qs(url.query), body)
            if response is None:
                self.connection.shutdown(socket.SHUT_RDWR)
                return
            status_code, response_document = response
            self.send_response(status_code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response_document).encode())

        do_GET = do_POST = forward_request  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        base_url = f"http://127.0.0.1:{server.server_port}"
        # The first two variables make the client use the URL unchanged, without looking up instances in IBM's catalog.
        environment = {
            "QISKIT_IBM_URL": f"{base_url}/experimental",
            "QISKIT_FUNCTIONS_EXPERIMENTAL": "1",
            "IAM_URL": base_url,
            "QISKIT_IBM_TOKEN": API_TOKEN,
            "QISKIT_IBM_INSTANCE": "crn:v1:bluemix:public:quantum-computing:us-east:a/test:test::",
            "QISKIT_IBM_CHANNEL": "ibm_quantum_platform",
            "no_proxy": "127.0.0.1",
        }
        for variable_name, value in environment.items():
            monkeypatch.setenv(variable_name, value)
        thread = threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01})
        thread.start()
        try:
            yield service
        finally:
            server.shutdown()
            thread.join()
