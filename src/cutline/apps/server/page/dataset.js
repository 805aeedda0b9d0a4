// A WebDataset tar archive, which `cutline train` reads: each image has a .txt member with the same stem.

const BLOCK_BYTES = 512;
const MAX_STEM_BYTES = 80; // The name field of a tar header holds 100 bytes.
const IMAGE_SUFFIX_PATTERN = /\.(avif|bmp|gif|hei[cf]|hif|jfif|jp2|jpe?g?|p[gp]m|png|tiff?|webp)$/i;
const encodeUtf8 = (text) => new TextEncoder().encode(text);

/** Each sample has `name`, `text`, `image` (a Blob) and, if its format is not that of `name`, `newSuffix`. */
export function createArchive(samples) {
  const usedStems = new Set();
  const parts = samples.flatMap(({ name, text, image, newSuffix }) => {
    const stem = allocateStem(name.replace(IMAGE_SUFFIX_PATTERN, ""), usedStems);
    // The reader detects the format from the content, but it requires an image suffix.
    const suffix = newSuffix ?? name.match(IMAGE_SUFFIX_PATTERN)?.[0] ?? ".jpg";
    const line = `${text.trim().replace(/\s+/g, " ")}\n`; // A second line would be a second caption.
    return [...createMember(stem + suffix, image), ...createMember(`${stem}.txt`, new Blob([line]))];
  });
  return new Blob([...parts, new Uint8Array(2 * BLOCK_BYTES)], { type: "application/x-tar" });
}

/** Returns a sanitized `name` that is not in `usedStems`, ignoring case, and adds it to that set. */
function allocateStem(name, usedStems) {
  const characters = [...name.normalize().replace(/[^\p{L}\p{M}\p{N} _-]/gu, "_")];
  while (encodeUtf8(characters.join("")).length > MAX_STEM_BYTES) characters.pop();
  const baseStem = characters.join("") || "image";
  let stem = baseStem;
  for (let copyNumber = 2; usedStems.has(stem.toLowerCase()); copyNumber++) stem = `${baseStem}-${copyNumber}`;
  usedStems.add(stem.toLowerCase());
  return stem;
}

/** Returns the ustar header, the content and the padding of one archive member. */
function createMember(name, content) {
  const header = new Uint8Array(BLOCK_BYTES);
  const writeField = (offset, text) => header.set(encodeUtf8(text), offset);
  const toOctal = (number, digitCount) => number.toString(8).padStart(digitCount, "0");
  writeField(0, name);
  writeField(100, toOctal(0o644, 7)); // mode
  writeField(108, toOctal(0, 7)); // uid
  writeField(116, toOctal(0, 7)); // gid
  writeField(124, toOctal(content.size, 11));
  writeField(136, toOctal(Math.floor(Date.now() / 1000), 11)); // mtime
  writeField(148, " ".repeat(8)); // The checksum is computed with this field set to spaces.
  writeField(156, "0"); // typeflag: a regular file
  writeField(257, "ustar\u000000");
  const checksum = header.reduce((sum, byte) => sum + byte, 0);
  writeField(148, `${toOctal(checksum, 6)}\0`);
  return [header, content, new Uint8Array((BLOCK_BYTES - (content.size % BLOCK_BYTES)) % BLOCK_BYTES)];
}
