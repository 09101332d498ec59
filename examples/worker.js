// A worker process in JavaScript, which counts the words of each payload. As an actor, it keeps a total of them. It
// needs Node.js 26 and `npm install`.
//
//   billet agent --worker 'words=node examples/worker.js'
//   billet run --handler words --each-line README.md
//   billet actor create-or-get total --handler words
const fs = require("node:fs");
const protocol = require("protobufjs").loadSync(`${__dirname}/../proto/billet/v1/worker.proto`);
const [ToWorker, FromWorker] = ["ToWorker", "FromWorker"].map((name) => protocol.lookupType(name));
const SOCKET = 3;

function read(length) {
  const buffer = Buffer.alloc(length);
  for (let have = 0, count; have < length; have += count) {
    count = fs.readSync(SOCKET, buffer, have, length - have);
    if (count === 0) process.exit(0);
  }
  return buffer;
}

function send(message) {
  const [length, body] = [Buffer.alloc(4), FromWorker.encode(message).finish()];
  length.writeUInt32BE(body.length);
  fs.writeFileSync(SOCKET, Buffer.concat([length, body]));
}

function countWords(text) {
  if (text.includes("\ufffd")) throw new Error("the payload is not UTF-8");
  return text.split(/\s+/).filter(Boolean).length;
}

function answer(id, work) {
  try {
    send({ result: { id, value: Buffer.from(`${work()}\n`) } });
  } catch (error) {
    send({ result: { id, error: error.message } });
  }
}

let total = 0;
send({ hello: { hostsActors: true } });
for (;;) {
  const { run, construct, calls, close } = ToWorker.decode(read(read(4).readUInt32BE()));
  for (const { payload } of run?.tasks ?? []) answer(0, () => countWords(payload.toString()));
  if (construct) send({ constructed: {} });
  for (const { id, payload } of calls?.calls ?? []) answer(id, () => (total += countWords(payload.toString())));
  if (close) send({ result: {} });
}
