import * as Either from "effect/Either"
import { MIMEType } from "node:util"

/** A `Content-Type`, if it is well formed. */
export const parseMediaType = (header: string | undefined): MIMEType | undefined =>
  Either.getOrUndefined(Either.try(() => new MIMEType(header ?? "")))

/**
 * A multipart body up to its closing delimiter, and no bytes if it has no parts. It throws for a body without one, as
 * the platform's parser spins for ever on a file that never ends.
 */
export const upToClosing = (body: Buffer, boundary: string): Buffer => {
  if (boundary === "" || /[^\x20-\x7e]|["\\]/.test(boundary))
    throw new Error("The multipart body has no valid boundary")
  const closing = `--${boundary}--`
  if (body.toString("latin1", 0, closing.length) === closing) return Buffer.alloc(0)
  const end = body.indexOf(`\r\n${closing}`)
  if (end === -1) throw new Error("The multipart body has no closing boundary")
  return Buffer.concat([body.subarray(0, end), Buffer.from(`\r\n${closing}\r\n`)])
}
