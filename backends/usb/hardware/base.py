"""The parts of the real USB backends that are common to pyusb and python-libusb1."""

import math
from abc import abstractmethod
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from time import perf_counter, sleep
from typing import Any, ClassVar, NamedTuple, override

from hwctl.backends.usb.hardware import discovery, libusb_errors, rig_template
from hwctl.backends.usb.hardware.discovery import DeviceInfo
from hwctl.core import options
from hwctl.core.diagnostics import Diagnostic
from hwctl.core.errors import BackendError, FaultsUnsupported, InputError, collect_errors
from hwctl.domains.usb.backend import UsbHost
from hwctl.domains.usb.frames import DEFAULT_WINDOW_S
from hwctl.domains.usb.port import CONTROL_TIMEOUT_S, Port, TransferError
from hwctl.domains.usb.types import Device, Endpoint, Fault, Speed

CONTROL_TIMEOUT_MS = round(CONTROL_TIMEOUT_S * 1000)


class DeviceOperations(NamedTuple):
    """The libusb operations on an open device, which pyusb and python-libusb1 provide under different names."""

    get_configuration: Callable[[], int]
    set_configuration: Callable[[int], Any]
    is_kernel_driver_active: Callable[[int], bool]
    detach_kernel_driver: Callable[[int], Any]
    attach_kernel_driver: Callable[[int], Any]
    claim_interface: Callable[[int], Any]
    release_interface: Callable[[int], Any]
    set_interface_alt_setting: Callable[[int, int], Any]
    clear_halt: Callable[[int], Any]


class HardwarePort(Port):
    """The base class of the `Port` implementations that transfer data to and from a real USB device.

    It configures the device and claims its interfaces. A subclass opens the device and implements the transfers.

    Args:
        device: The rig's description of the device.
        grace_s: The constant term of a bulk transfer's timeout, in seconds. The host adds it to `TIMEOUT_MARGIN` (1.25)
            times the transfer's expected time on the bus.
    """

    library_errors: ClassVar[tuple[type[Exception], ...]]
    """The exception types that the subclass's USB library raises."""
    _operations: DeviceOperations

    def __init__(self, device: Device, grace_s: float) -> None:
        self.grace_s = grace_s
        self._device = device
        self._cleanup_stack = ExitStack()

    def acquire(self, speed: Speed, claim: bool = True) -> None:
        """Open the device, check it against the rig, configure it, and claim only the interfaces that the rig uses.

        Args:
            speed: The rig's `system.speed`.
            claim: Whether to configure and claim the device. If false, it is only opened and checked.

        Raises:
            InputError: Several devices match the rig, or the descriptors differ from the rig.
            BackendError: The device is absent, cannot be opened or claimed, or is bound to a kernel driver while the
                rig does not set `detach_driver`.
        """
        device_info = discovery.find_device(self._device)
        try:
            self._operations = self._open_device(device_info)
            self._configure_device(device_info, speed, claim)
        except self.library_errors as error:
            reason = libusb_errors.describe_open_error(device_info.id, self._get_error_code(error))
            raise BackendError(f"the device {device_info.id} at port {device_info.port}: {reason}") from None

    @override
    def clear_halt(self, endpoint: Endpoint) -> None:
        try:
            self._operations.clear_halt(endpoint.address)
        except self.library_errors as error:
            raise self._translate_error(error) from None

    @override
    def close(self) -> None:
        self._cleanup_stack.close()

    def _configure_device(self, device_info: DeviceInfo, speed: Speed, claim: bool) -> None:
        operations = self._operations
        descriptors = device_info.endpoints
        active_configuration_value = operations.get_configuration()
        first_configuration_value = min((descriptor.configuration for descriptor in descriptors), default=1)
        configuration_value = self._device.configuration or active_configuration_value or first_configuration_value
        matched_descriptors = discovery.match_endpoints(self._device, device_info, configuration_value, speed)
        alt_setting_by_interface = {descriptor.interface: descriptor.alternate for descriptor in matched_descriptors}
        if configuration_value == active_configuration_value:
            interfaces_to_detach = list(alt_setting_by_interface)
        else:  # A kernel driver on any interface blocks a change of configuration.
            interfaces_to_detach = sorted(
                {
                    descriptor.interface
                    for descriptor in descriptors
                    if descriptor.configuration == active_configuration_value
                }
            )
        for interface_number in interfaces_to_detach:
            self._detach_kernel_driver(interface_number, dry_run=not claim)
        if not claim:
            return
        if configuration_value != active_configuration_value:
            operations.set_configuration(configuration_value)
            self._register_cleanup(operations.set_configuration, active_configuration_value or configuration_value)
        for interface_number, alt_setting in alt_setting_by_interface.items():
            self._detach_kernel_driver(interface_number, dry_run=False)
            operations.claim_interface(interface_number)
            self._register_cleanup(operations.release_interface, interface_number)
            if any(descriptor.alternate for descriptor in descriptors if descriptor.interface == interface_number):
                operations.set_interface_alt_setting(interface_number, alt_setting)
        self._on_interfaces_claimed()

    def _detach_kernel_driver(self, interface_number: int, dry_run: bool) -> None:
        """Detach the kernel driver that is bound to an interface, if there is one. `close` reattaches the driver.

        With `dry_run`, only check that the rig allows detaching.

        Raises:
            BackendError: A driver is bound, and the rig does not set `detach_driver`.
        """
        # Windows does not support this query.
        if not self._call_ignoring_errors(self._operations.is_kernel_driver_active, interface_number):
            return
        if not self._device.detach_driver:
            raise BackendError(
                f'a kernel driver is bound to interface {interface_number} of the device "{self._device.name}"; '
                "to detach it during the run, set detach_driver = true on the rig's device"
            )
        if not dry_run:
            self._operations.detach_kernel_driver(interface_number)
            self._register_cleanup(self._operations.attach_kernel_driver, interface_number)

    def _register_cleanup(self, operation: Callable[[int], Any], argument: int) -> None:
        self._cleanup_stack.callback(self._call_ignoring_errors, operation, argument)

    def _call_ignoring_errors(self, operation: Callable[[int], Any], argument: int) -> Any:
        with suppress(*self.library_errors):
            return operation(argument)
        return None

    def _translate_error(self, error: Exception) -> TransferError:
        return libusb_errors.make_transfer_error(self._get_error_code(error))

    def _on_interfaces_claimed(self) -> None:
        """Run a subclass's setup after the interfaces are claimed, and before the rig's `start` commands are sent.

        The default does nothing. An override can start background transfers, as `LibusbPort` does.
        """

    @abstractmethod
    def _open_device(self, device_info: DeviceInfo) -> DeviceOperations:
        """Open a device with the subclass's USB library, and return its `DeviceOperations`.

        A subclass must implement this, and push a callback that closes the device onto `_cleanup_stack`.

        Args:
            device_info: The attached device to open, as found by `discovery.find_device`.
        """

    @abstractmethod
    def _get_error_code(self, error: Any) -> int:
        """Return the libusb error code of an exception from the USB library. A subclass must implement this.

        Args:
            error: The exception, which is an instance of one of `library_errors`.
        """


def to_timeout_ms(timeout_s: float) -> int:
    """Return `timeout_s` in milliseconds, rounded up. The minimum is 1, because libusb treats 0 as no timeout."""
    return max(math.ceil(timeout_s * 1000), 1)


class HardwareHost(UsbHost):
    """The base class of the `pyusb` and `libusb` backends, which control real USB devices in real time."""

    class Options(options.Options, frozen=True):
        """A rig's `[backend.pyusb]` or `[backend.libusb]` table."""

        generate: bool = False
        """Whether generated data is sent to the OUT endpoints that have a rate or a workload table, but no source."""
        grace_s: options.PositiveSeconds = 0.002
        """The constant term of a bulk transfer's timeout, which is added to 1.25 times its expected time on the bus."""

    options: Options
    real = True
    port_class: ClassVar[type[HardwarePort]]
    """The port implementation for the subclass's USB library."""
    _clock_origin_s = math.inf

    @classmethod
    def generate_rig_text(cls, device: str) -> str:
        """Return the TOML text of a rig for the attached device whose `VID:PID` is `device`, for `hwctl init`."""
        return rig_template.generate_rig_text(device)

    @classmethod
    def check_environment(cls) -> list[Diagnostic]:
        """Return diagnostics for `hwctl doctor`: whether libusb works, and which attached devices cannot be opened."""
        try:
            device_infos = discovery.list_devices()
        except BackendError as error:
            return [Diagnostic("libusb", "lacking", str(error))]
        return [
            Diagnostic("libusb", "ok", f"devices attached: {len(device_infos)}"),
            *(
                Diagnostic(f"USB {device_info.id} at {device_info.port}", "lacking", device_info.problem)
                for device_info in device_infos
                if device_info.problem
            ),
        ]

    @override
    def diagnose(self) -> list[str]:
        error_messages = super().diagnose()
        with collect_errors(error_messages):
            self._check_rig()
        for device in self.bus.devices:
            with collect_errors(error_messages), closing(self.port_class(device, self.options.grace_s)) as port:
                port.acquire(self.bus.speed, claim=False)
        return list(dict.fromkeys(error_messages))

    @override
    def _check_fault(self, fault: Fault) -> None:
        raise FaultsUnsupported(f"{self.rig.path}: faults can be injected only on the sim backend")

    def _check_rig(self) -> None:
        """Check that the rig needs no feature that this backend lacks.

        An override calls the default, and then checks the restrictions of its USB library.

        Raises:
            InputError: The rig has faults, or its scheduling window is shorter than `DEFAULT_WINDOW_S`.
        """
        for fault in self.rig.faults:
            self._check_fault(fault)
        if self.frame_budget.window_s < DEFAULT_WINDOW_S - 1e-9:
            min_window_frames = round(DEFAULT_WINDOW_S / self.frame_budget.timing.frame_s)
            raise InputError(
                f"{self.rig.path}: user space cannot schedule single frames; "
                f"make system.window_frames {min_window_frames} or more"
            )

    @override
    def _open(self) -> None:
        self._check_rig()
        self._clock_origin_s = math.inf

    @override
    def _connect(self, device: Device) -> Port:
        port = self.port_class(device, self.options.grace_s)
        try:
            port.acquire(self.bus.speed)
        except BaseException:
            port.close()
            raise
        return port

    @override
    def _should_generate_data(self, endpoint: Endpoint) -> bool:
        return self.options.generate and super()._should_generate_data(endpoint)

    @override
    def _start_clock(self) -> None:
        self._clock_origin_s = perf_counter()

    @override
    def _clock(self) -> float:
        return max(perf_counter() - self._clock_origin_s, 0.0)

    @override
    def _wait_until(self, time_s: float) -> None:
        sleep(max(time_s - self._clock(), 0))
