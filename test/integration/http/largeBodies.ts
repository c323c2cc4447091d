const json = "application/json"
const form = "application/x-www-form-urlencoded"
const multipart = "multipart/form-data; boundary=x"

// In no order, so that sorting has work to do.
const nameAt = (index: number) => (Math.imul(index, 0x9e3779b1) >>> 0).toString(36)

const list = (bytes: number, item: (index: number) => string, separator = ",") => {
  const items = []
  for (let length = 0; length < bytes; length += Buffer.byteLength(items.at(-1) + separator)) {
    items.push(item(items.length))
  }
  return items.join(separator)
}
const fill = (bytes: number, unit: string) => unit.repeat(bytes / Buffer.byteLength(unit))
const part = (name: string, content: string, more = "") =>
  `--x\r\ncontent-disposition: form-data; name="${name}"${more}\r\n\r\n${content}\r\n`
const object = (bytes: number) => `{${list(bytes, (index) => `"${nameAt(index)}":1`)}}`

/** The shapes that cost a fingerprint the most, each as a media type and a body of about a given size. */
export const largeBodies: Record<string, readonly [type: string, make: (bytes: number) => string]> = {
  "one object": [json, object],
  "names that start alike": [json, (bytes) => `{${list(bytes, (at) => `"${"é".repeat(2000)}${nameAt(at)}":1`)}}`],
  records: [json, (bytes) => `[${list(bytes, (at) => `{"name":"${nameAt(at)}","id":${at},"note":"a short note"}`)}]`],
  numbers: [json, (bytes) => `[${list(bytes, (at) => `${at}.1250e3`)}]`],
  "one number": [json, (bytes) => `1${fill(bytes, "0")}`],
  "one string": [json, (bytes) => `"${fill(bytes, "aé😀")}"`],
  "one escaped string": [json, (bytes) => `"${fill(bytes, String.raw`\u00e9\n\ud83d\ude00\/\ud83d`)}"`],
  "white space": [json, (bytes) => `[${fill(bytes, " ")}1]`],
  "deep nesting": [json, (bytes) => `[${list(bytes, () => `${'{"b":1,"a":['.repeat(249)}${"]}".repeat(249)}`)}]`],
  "deep long strings": [
    json,
    (bytes) => `[${list(bytes, () => `${"[".repeat(499)}"${fill(17_000, "a")}"${"]".repeat(499)}`)}]`
  ],
  "many fields": [form, (bytes) => list(bytes, (at) => `${nameAt(at)}=${fill(100, "%C3%A9+a")}`, "&")],
  "one field": [form, (bytes) => `a=${fill(bytes, "%C3%A9+é~😀")}`],
  "stray percent signs": [form, (bytes) => `a=${fill(bytes, "%%41%4%41%Ł")}`],
  "one file": [multipart, (bytes) => `${part("a", fill(bytes, "a"), '; filename="a"')}--x--`],
  "one text part": [multipart, (bytes) => `${part("a", fill(bytes, 'é😀"\n'))}--x--`],
  "one JSON part": [multipart, (bytes) => `${part("a", object(bytes), `\r\ncontent-type: ${json}`)}--x--`],
  "long part headers": [
    multipart,
    (bytes) => `${list(bytes, (at) => part(fill(12_000, "a") + nameAt(at), "1"), "")}--x--`
  ],
  "many files": [
    multipart,
    (bytes) => `${list(bytes, (at) => part(nameAt(at), fill(12_000, "\r\n-"), '; filename="a"'), "")}--x--`
  ],
  "only boundaries": [multipart, (bytes) => fill(bytes, "--x")],
  bytes: ["application/octet-stream", (bytes) => fill(bytes, "a")]
}
