"""A launch's counts as a table, by source line."""

from tirx_kernels.sim.observations import Access, source_line
from tirx_kernels.sim.records import Record
from tirx_kernels.sim.transactions import WARP

UNITS = {"global": "sectors", "shared": "wavefronts"}


def report(record: Record) -> str:
    """Totals, then every line that reaches into memory or leaves lanes idle."""
    flops, moved = (
        record.matrix_flops + record.scalar_flops,
        record.bytes_read + record.bytes_written,
    )
    rows = [
        f"{record.name} (simulated): {record.blocks:,} block{'s' * (record.blocks != 1)}, "
        f"{flops:,} FLOPs, {record.bytes_read:,} bytes read and {record.bytes_written:,} written"
        + (f", {flops / moved:.3g} FLOPs per byte" if moved else "")
    ]
    divergent = {w: a for w, a in record.lines.items() if a.lanes < WARP * a.warps}
    for where in sorted({a.where for a in record.accesses} | set(divergent), key=source_line):
        rows.append("line {}: {}".format(*source_line(where)))
        rows += [_row(access) for access in record.accesses if access.where == where]
        if where in divergent:
            rows.append(f"    {divergent[where].lanes_per_warp:.3g} of {WARP} lanes active")
    return "\n".join(rows)


def _row(access: Access) -> str:
    what = f"{access.space} {access.direction} {access.buffer}"
    excess = access.transactions / access.ideal
    unit = UNITS[access.space].removesuffix("s" * (access.per_request == 1))
    return (
        f"    {what:<22} {access.requests:>8,} requests of {access.width:>2} B a lane, "
        f"{access.per_request:>5.4g} {unit} each "
        + (f"({excess:.3g}× the ideal)" if excess > 1 else "(ideal)")
    )
