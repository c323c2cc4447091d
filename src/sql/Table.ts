/** A table's name, checked and quoted, from which the names of its indexes and functions derive. */
export interface Table {
  /** Quoted, with its schema if it has one. */
  readonly name: string
  /** Quoted. Without one, `search_path` decides. */
  readonly schema: string | undefined
  /** Quoted, without its schema. */
  readonly unqualified: string
  /** A function or table beside this one. */
  readonly sibling: (suffix: string) => string
  /** An index on this table: Postgres refuses a schema there. */
  readonly index: (suffix: string) => string
}

const namePattern = /^(?:([\p{L}\p{M}\p{N}_-]+)\.)?([\p{L}\p{M}\p{N}_-]+)$/u
// Postgres silently cuts names at 63 bytes, and suffixes need room.
const maxNameBytes = 48

/** `schema` is quoted already. */
export const tableIn = (schema: string | undefined, table: string): Table => {
  const qualifier = schema === undefined ? "" : `${schema}.`
  return {
    name: `${qualifier}"${table}"`,
    schema,
    unqualified: `"${table}"`,
    sibling: (suffix) => `${qualifier}"${table}_${suffix}"`,
    index: (suffix) => `"${table}_${suffix}"`
  }
}

/** Reads `table` or `schema.table`, or throws an error that says what is allowed. */
export const parseTable = (input: string): Table => {
  const [, schema, table] = namePattern.exec(input) ?? []
  if (table === undefined || Buffer.byteLength(table) > maxNameBytes || Buffer.byteLength(schema ?? "") > 63) {
    throw new TypeError(
      `table must be "name" or "schema.name", of letters, digits, "_" and "-", the name at most ${maxNameBytes} bytes and the schema 63, not ${JSON.stringify(input)}`
    )
  }
  return tableIn(schema === undefined ? undefined : `"${schema}"`, table)
}
