/**
 * Only a statement without parameters can share a round trip with BEGIN. Two layers of quoting: the array's, then the
 * string's. An E string reads the same whatever the server's settings.
 */
export const arrayLiteral = (cells: ReadonlyArray<string | number | null | undefined>): string => {
  const items = cells.map((cell) => (cell == null ? "NULL" : `"${String(cell).replace(/["\\]/g, "\\$&")}"`))
  return `E'{${items.join(",").replace(/['\\]/g, "$&$&")}}'`
}
