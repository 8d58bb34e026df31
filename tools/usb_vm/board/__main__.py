"""The board's event loop, which runs until the VM stops: `python -m board MOUNT_POINT full|high`."""

import select
import sys

from board.descriptors import COMMAND_ENDPOINT, ENDPOINTS, build_descriptors
from board.firmware import BoardFirmware
from board.functionfs import EventType, GadgetFunction, SetupPacket
from board.transfers import TransferQueue


def serve_board(mount_point: str, speed: str) -> None:
    """Serve the board's control requests and transfers indefinitely.

    `mount_point` is the directory of the FunctionFS instance. `speed` is "full" or "high".
    """
    gadget_function = GadgetFunction(mount_point, build_descriptors("full"), build_descriptors("high"))
    transfer_queue = TransferQueue(gadget_function.open_endpoints(ENDPOINTS))
    firmware = BoardFirmware(transfer_queue, COMMAND_ENDPOINT.get_packet_bytes(speed))
    while True:
        readable_fds, _, _ = select.select([gadget_function.fileno(), transfer_queue.fileno()], [], [])
        # Control events have priority, because they can make completed transfers obsolete.
        if gadget_function.fileno() not in readable_fds:
            transfer_queue.dispatch_completions()
            continue
        match gadget_function.read_event():
            case SetupPacket() as request:
                gadget_function.send_response(request, firmware.handle_request(request))
            case EventType.ENABLE:
                firmware.reset()
            case EventType.DISABLE | EventType.UNBIND:
                transfer_queue.cancel_transfers(*ENDPOINTS)


serve_board(*sys.argv[1:])
