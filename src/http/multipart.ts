import * as Multipart from "@effect/platform/Multipart"
import * as Stream from "effect/Stream"
import { MIMEType } from "node:util"

/** A `Content-Type`, if it is well formed. */
export const parseMediaType = (header: string | undefined): MIMEType | undefined => {
  try {
    return new MIMEType(header ?? "")
  } catch {
    return undefined
  }
}

export const isJson = (essence: string): boolean => essence.endsWith("/json") || essence.endsWith("+json")

/** The parts of a whole multipart body, by the platform's parser. `feed` hands it the bytes. */
export const partsOf = (
  body: Buffer,
  contentType: string | undefined,
  feed: (bytes: Buffer) => Stream.Stream<Uint8Array> = Stream.succeed
): Stream.Stream<Multipart.Part, Multipart.MultipartError> => {
  const boundary = parseMediaType(contentType)?.params.get("boundary")
  // That parser spins for ever on a file that never ends, so it sees only a body that stops at its closing delimiter.
  if (!boundary || /[^\x20-\x7e]|["\\]/.test(boundary)) return malformed("has no valid boundary")
  const closing = `--${boundary}--`
  if (body.toString("latin1", 0, closing.length) === closing) return Stream.empty
  const end = body.indexOf(`\r\n${closing}`)
  if (end === -1) return malformed("has no closing boundary")
  return Stream.pipeThroughChannel(
    Stream.suspend(() => feed(Buffer.concat([body.subarray(0, end), Buffer.from(`\r\n${closing}\r\n`)]))),
    Multipart.makeChannel({ "content-type": `multipart/form-data; boundary="${boundary}"` })
  )
}

const malformed = (problem: string): Stream.Stream<never, Multipart.MultipartError> =>
  Stream.fail(new Multipart.MultipartError({ reason: "Parse", cause: new Error(`The multipart body ${problem}`) }))
